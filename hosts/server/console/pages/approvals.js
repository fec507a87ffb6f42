// Every call that waits for a person.

import { approvalCards } from "../chat/approvals.js";
import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { use, usePages } from "../core/live.js";
import { pending } from "../core/widgets.js";
import { sheet } from "./table.js";

export function approvalsPage() {
  const query = usePages("approvals", { size: 25 });
  const waiting = use("approvals/count").value;
  const cards = approvalCards(query);
  return {
    title: "Approvals",
    heading: waiting?.count > 0 && h("span.pill.warn", {}, count(waiting.count), waiting.more && "+", " waiting"),
    body: sheet("approvals", h("div.narrow", {}, cards, pending(query) ?? (!query.cards.size && h("p.empty", {}, "No call waits for approval.")))),
  };
}
