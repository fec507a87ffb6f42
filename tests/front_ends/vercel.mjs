// AbstractChat is all of useChat but its binding to React.
import assert from "node:assert/strict";
import { EventEmitter, once } from "node:events";
import * as ai from "ai";
import { get, headers, killAndRestartServer, post, run, url } from "./driver.mjs";

class Chat extends ai.AbstractChat {
  constructor(id, { messages = [], ...options } = {}) {
    const events = new EventEmitter();
    const state = {
      status: "ready",
      messages,
      snapshot: structuredClone,
      pushMessage: (message) => state.replaceMessage(state.messages.length, message),
      replaceMessage(index, message) {
        state.messages = state.messages.toSpliced(index, 1, structuredClone(message));
        events.emit("change");
      },
    };
    const transport = new ai.DefaultChatTransport({ api: `${url}/v1/ui/vercel`, headers });
    super({ id, state, transport, onFinish: () => events.emit("change"), ...options });
    this.events = events;
  }

  get shown() {
    return show(this.messages);
  }

  async until(last) {
    while (this.shown.at(-1) !== last) await once(this.events, "change");
  }

  async answer(approved, next) {
    await this.addToolApprovalResponse({ id: this.lastMessage.parts.at(-1).approval.id, approved });
    while (this.shown.at(-1) !== next || this.status !== "ready") await once(this.events, "change");
  }

  async assertStored(expected) {
    assert.deepEqual(this.shown, expected);
    const stored = await ai.validateUIMessages({ messages: await history(this.id) });
    assert.deepEqual(show(stored), expected);
    assert.deepEqual(stored.map((each) => each.id), this.messages.map((each) => each.id));
  }
}

const sendAutomaticallyWhen = (state) =>
  ai.lastAssistantMessageIsCompleteWithApprovalResponses(state) || ai.lastAssistantMessageIsCompleteWithToolCalls(state);
const history = (id) => get(`/v1/ui/vercel/${encodeURIComponent(id)}/messages`);
const show = (messages) => messages.flatMap((each) => each.parts.filter((part) => part.type !== "step-start").map(line));

function line(part) {
  if (part.type === "text") return part.text;
  return `${part.type} ${part.text ?? part.url ?? (part.output ? JSON.stringify(part.output) : part.state)}`;
}

await run({
  async "a tool round"(id) {
    const chat = new Chat(id, { onToolCall: () => assert.fail("The server's tools are not the client's to run.") });
    await chat.sendMessage({ text: "weather" });
    await chat.assertStored(["weather", 'tool-weather {"sky":"clear"}', 'got: {"sky": "clear"}']);
  },

  async "reasoning and files"(id) {
    const chat = new Chat(id);
    const file = { type: "file", mediaType: "application/pdf", filename: "a.pdf", url: "data:application/pdf;base64,cGRm" };
    await chat.sendMessage({ text: "think" });
    await chat.sendMessage({ text: "read", files: [file] });
    await chat.sendMessage({ text: "chart" });
    await chat.assertStored([
      ...["think", "reasoning Hmm.", "Thought."],
      ...[`file ${file.url}`, "read", "a.pdf: pdf"],
      ...["chart", 'tool-chart "A chart."', "file data:image/png;base64,cG5n", "got: A chart."],
    ]);
  },

  async "an approval"(id) {
    const first = new Chat(id);
    await first.sendMessage({ text: "pay" });
    await first.assertStored(["pay", "tool-pay approval-requested"]);
    const reloaded = new Chat(id, { messages: await history(id), sendAutomaticallyWhen });
    await reloaded.addToolApprovalResponse({ id: reloaded.lastMessage.parts.at(-1).approval.id, approved: true });
    await reloaded.until("got: paid");
    await reloaded.assertStored(["pay", 'tool-pay "paid"', "got: paid"]);
  },

  async "a denial"(id) {
    const chat = new Chat(id);
    await chat.sendMessage({ text: "pay" });
    await chat.addToolApprovalResponse({ id: chat.lastMessage.parts.at(-1).approval.id, approved: false, reason: "Dear." });
    await chat.sendMessage();
    assert.match(chat.shown[2], /denied it. Dear./);
    await chat.assertStored(["pay", "tool-pay output-denied", chat.shown[2]]);
  },

  async "a browser tool"(id) {
    const ran = [];
    const chat = new Chat(id, {
      sendAutomaticallyWhen: ai.lastAssistantMessageIsCompleteWithToolCalls,
      onToolCall({ toolCall: { toolName, toolCallId } }) {
        ran.push(toolName);
        chat.addToolOutput({ tool: toolName, toolCallId, output: { city: "Porto" } });
      },
    });
    await chat.sendMessage({ text: "weather locate" });
    await chat.until('got: {"city": "Porto"}');
    assert.deepEqual(ran, ["locate"]);
    const calls = ['tool-weather {"sky":"clear"}', 'tool-locate {"city":"Porto"}'];
    await chat.assertStored(["weather locate", ...calls, 'got: {"city": "Porto"}']);
  },

  async "a subagent that asks"(id) {
    const options = {
      sendAutomaticallyWhen,
      onToolCall: ({ toolCall: { toolName, toolCallId } }) => void chat.addToolOutput({ tool: toolName, toolCallId, output: "Porto" }),
    };
    let chat = new Chat(id, options);
    await chat.sendMessage({ text: "have someone pay" });
    assert.deepEqual(chat.shown, ["have someone pay", "tool-delegate input-available", "tool-pay approval-requested"]);
    await chat.assertStored(chat.shown);
    chat = new Chat(id, { messages: await history(id), ...options });
    await chat.answer(true, "got: got: paid");
    assert.deepEqual(chat.shown.slice(1), ['tool-delegate "got: paid"', 'tool-pay "Allowed."', "got: got: paid"]);
    await chat.sendMessage({ text: "have someone locate" });
    await chat.until("got: got: Porto");
  },

  async "approvals in order"(id) {
    const chat = new Chat(id, { sendAutomaticallyWhen });
    await chat.sendMessage({ text: "sign both" });
    await chat.answer(false, "tool-sign approval-requested");
    await chat.answer(true, "got: signed b");
    assert.deepEqual(chat.shown.slice(1, 3), ["tool-sign output-error", 'tool-sign "signed b"']);
    await ai.validateUIMessages({ messages: chat.messages });
  },

  async "a regenerate and an edit"(id) {
    const prepareSendMessagesRequest = ({ id, messages, trigger, messageId }) => ({
      body: { id, messages: messages.slice(-1), trigger, messageId },
    });
    const transport = new ai.DefaultChatTransport({ api: `${url}/v1/ui/vercel`, headers, prepareSendMessagesRequest });
    const chat = new Chat(id, { transport });
    await chat.sendMessage({ text: "one" });
    await chat.sendMessage({ text: "roll" });
    await chat.regenerate();
    await chat.assertStored(["one", "re: one", "roll", "roll 2"]);
    await chat.sendMessage({ text: "two", messageId: chat.messages[0].id });
    await chat.sendMessage({ text: "recall" });
    await chat.assertStored(["two", "re: two", "recall", "two | re: two | recall"]);
  },

  async "errors"(id) {
    const chat = new Chat(id);
    await chat.sendMessage({ text: "fail" });
    assert.equal(chat.error.message, "The model is down.");
    await chat.sendMessage({ text: "a secret" });
    assert.deepEqual(JSON.parse(chat.error.message).error, { type: "InputRefused", message: "No secrets." });
    await chat.sendMessage({ text: "recall" });
    assert.equal(chat.shown.at(-1), "fail | recall");
    await chat.sendMessage({ text: "stumble" });
    const kept = chat.lastMessage.parts.filter((part) => part.text && !part.providerMetadata?.repertory.retracted);
    assert.deepEqual(kept.map(line), ["Right."]);
  },

  async "a reload and a stop"(id) {
    const first = new Chat(id);
    first.sendMessage({ text: "hang" });
    await first.until("Half");
    await first.stop();
    const reloaded = new Chat(id, { messages: await history(id) });
    const resumed = reloaded.resumeStream();
    await reloaded.until("Half");
    await post(`/v1/ui/vercel/${id}/stop`);
    await resumed;
    assert.equal(reloaded.status, "ready");
    await reloaded.assertStored(["hang", "Half"]);
    assert.equal((await fetch(`${url}/v1/ui/vercel/${id}/stream`, { headers })).status, 204);
  },

  async "a kill in mid-stream"(id) {
    const chat = new Chat(id);
    const sent = chat.sendMessage({ text: "hang until killed" });
    await chat.until("Half");
    await killAndRestartServer();
    await sent;
    assert.equal(chat.status, "error");
    await chat.resumeStream();
    await chat.assertStored(["hang until killed", "Half and whole."]);
  },
});
