import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { HttpAgent } from "@ag-ui/client";
import { get, headers, killAndRestartServer, post, run, url } from "./driver.mjs";

console.warn = assert.fail; // The client warns of what it has to strip from an event.

class Thread extends HttpAgent {
  events = [];

  constructor(threadId) {
    super({ url: `${url}/v1/ui/ag-ui`, headers, threadId });
    this.subscribe({ onEvent: ({ event }) => void this.events.push(event) });
  }

  send(content, subscriber) {
    this.addMessage({ id: randomUUID(), role: "user", content });
    return this.runAgent({}, subscriber);
  }

  // Resolves at the first text, with the promise of the run.
  start(content) {
    return new Promise((resolve) => {
      const running = this.send(content, { onTextMessageContentEvent: () => resolve({ running }) }).catch((error) => error);
    });
  }

  answer(approved) {
    return this.runAgent({ resume: [{ interruptId: this.pendingInterrupts[0].id, status: "resolved", payload: { approved } }] });
  }

  get shown() {
    return this.messages.map((each) => each.toolCalls?.map((call) => `${call.function.name}()`).join(" ") ?? each.content);
  }

  streamed(type, field) {
    return this.events.filter((each) => each.type === type).map((each) => each[field]);
  }

  async assertStored(expected) {
    assert.deepEqual(this.shown, expected);
    assert.deepEqual(this.messages, await get(`/v1/ui/ag-ui/${encodeURIComponent(this.threadId)}/messages`));
  }
}

await run({
  async "a tool round"(id) {
    const thread = new Thread(id);
    await thread.send("weather");
    assert.deepEqual(thread.streamed("TOOL_CALL_START", "toolCallName"), ["weather"]);
    assert.deepEqual(thread.streamed("TOOL_CALL_RESULT", "content"), ['{"sky": "clear"}']);
    assert.deepEqual(thread.streamed("TEXT_MESSAGE_START", "messageId"), [thread.messages.at(-1).id]);
    await thread.assertStored(["weather", "weather()", '{"sky": "clear"}', 'got: {"sky": "clear"}']);
  },

  async "reasoning and files"(id) {
    const thread = new Thread(id);
    const source = { type: "data", value: "cGRm", mimeType: "application/pdf" };
    const content = [{ type: "text", text: "read" }, { type: "document", source, metadata: { filename: "a.pdf" } }];
    await thread.send("think");
    await thread.send(content);
    assert.deepEqual(thread.streamed("REASONING_MESSAGE_CONTENT", "delta"), ["Hmm."]);
    await thread.assertStored(["think", "Hmm.", "Thought.", content, "a.pdf: pdf"]);
  },

  async "an approval"(id) {
    await new Thread(id).send("pay");
    const reloaded = new Thread(id);
    await reloaded.runAgent();
    const [interrupt] = reloaded.pendingInterrupts;
    assert.equal(interrupt.toolCallId, reloaded.messages[1].toolCalls[0].id);
    await reloaded.runAgent({ resume: [{ interruptId: interrupt.id, status: "resolved", payload: { approved: true } }] });
    await reloaded.assertStored(["pay", "pay()", "paid", "got: paid"]);
  },

  async "a denial"(id) {
    const thread = new Thread(id);
    await thread.send("pay");
    await thread.runAgent({ resume: [{ interruptId: thread.pendingInterrupts[0].id, status: "cancelled" }] });
    assert.equal(thread.messages[2].error, "blocked");
  },

  async "a browser tool"(id) {
    const thread = new Thread(id);
    await thread.send("locate");
    const [toolCallId] = thread.events.at(-1).outcome.pendingToolCallIds;
    thread.addMessage({ id: randomUUID(), role: "tool", toolCallId, content: "Porto" });
    await thread.runAgent();
    await thread.assertStored(["locate", "locate()", "Porto", "got: Porto"]);
  },

  async "a subagent that asks"(id) {
    const thread = new Thread(id);
    await thread.send("have someone pay");
    assert.deepEqual(thread.shown, ["have someone pay", "delegate()", "pay()"]);
    await thread.answer(true);
    await thread.assertStored(["have someone pay", "delegate()", "got: paid", "got: got: paid"]);
    await thread.send("have someone locate");
    const [toolCallId] = thread.events.at(-1).outcome.pendingToolCallIds;
    thread.addMessage({ id: randomUUID(), role: "tool", toolCallId, content: "Porto" });
    await thread.runAgent();
    assert.deepEqual(thread.shown.slice(-3), ["delegate()", "got: Porto", "got: got: Porto"]);
  },

  async "approvals in order"(id) {
    const thread = new Thread(id);
    await thread.send("sign both");
    await thread.answer(false);
    await thread.answer(true);
    assert.equal(thread.shown.at(-1), "got: signed b");
  },

  async "a regenerate and an edit"(id) {
    const thread = new Thread(id);
    await thread.send("one");
    await thread.send("roll");
    thread.setMessages(thread.messages.slice(0, -1));
    await thread.runAgent();
    await thread.assertStored(["one", "re: one", "roll", "roll 2"]);
    thread.setMessages([{ id: thread.messages[0].id, role: "user", content: "two" }]);
    await thread.runAgent();
    const forgetful = new Thread(id);
    await forgetful.send("recall");
    await forgetful.assertStored(["two", "re: two", "recall", "two | re: two | recall"]);
  },

  async "errors"(id) {
    const thread = new Thread(id);
    await thread.send("fail");
    assert.deepEqual(thread.streamed("RUN_ERROR", "message"), ["The model is down."]);
    await thread.send("stumble");
    await thread.assertStored(["fail", "stumble", "Right."]);
  },

  async "a reload and a stop"(id) {
    const first = new Thread(id);
    await first.start("hang");
    first.abortRun();
    const reloaded = new Thread(id);
    await reloaded.runAgent({}, { onTextMessageContentEvent: () => void post(`/v1/ui/ag-ui/${id}/stop`) });
    assert.equal(reloaded.events.at(-1).outcome.type, "cancelled");
    await reloaded.assertStored(["hang", "Half"]);
  },

  async "a kill in mid-stream"(id) {
    const thread = new Thread(id);
    const { running } = await thread.start("hang until killed");
    await killAndRestartServer();
    assert.ok((await running) instanceof Error);
    await thread.runAgent();
    await thread.assertStored(["hang until killed", "Half and whole."]);
  },
});
