// The pages besides a conversation's, in the order of the sidebar.

import { hasUsage, oversees } from "../core/session.js";
import { actorsPage, deadLettersPage, schedulesPage } from "./actors.js";
import { approvalsPage } from "./approvals.js";
import { overviewPage } from "./overview.js";
import { runsPage, tasksPage } from "./runs.js";
import { timelinePage } from "./timeline.js";
import { usagePage } from "./usage.js";

export const PAGES = {
  "overview": { label: "Overview", draw: overviewPage },
  "approvals": { label: "Approvals", draw: approvalsPage },
  "runs": { label: "Runs", draw: (place) => (place.id ? timelinePage(place) : runsPage(place)) },
  "tasks": { label: "Tasks", draw: tasksPage },
  "actors": { label: "Actors", draw: actorsPage, offered: oversees },
  "dead-letters": { label: "Dead letters", draw: deadLettersPage, offered: oversees },
  "schedules": { label: "Schedules", draw: schedulesPage, offered: oversees },
  "usage": { label: "Usage", draw: usagePage, offered: hasUsage },
};
