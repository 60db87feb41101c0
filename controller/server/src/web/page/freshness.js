// Says whether the screen is live, and if not, since when and why.

import { h, onButton, patch } from "./dom.js";
import { answering, origins } from "./link.js";
import { openOn } from "./session.js";

/** An election takes less, and needs no alarm. */
const QUIET_MS = 2_500;
const WORDS = { loading: "Loading", live: "Live", retrying: "Reconnecting", stale: "Stale", lost: "Not live" };

const badge = document.getElementById("freshness");
const alarm = document.getElementById("alarm");
let answeredAt, failingSince;

alarm.addEventListener("click", onButton(openOn));

function say(state, ...warning) {
  const [name] = [...origins].find(([, origin]) => origin === answering()) ?? [];
  const isElsewhere = name && answering() !== location.origin && state === "live";
  document.body.dataset.freshness = state;
  patch(badge, WORDS[state], isElsewhere && ` through ${name}`);
  patch(alarm, warning);
  alarm.hidden = warning.length === 0;
}

export function reset() {
  answeredAt = failingSince = null;
  say("loading");
}

export function answered(isStale) {
  [answeredAt, failingSince] = [new Date(), null];
  if (isStale) say("stale", "The controllers have no quorum. This is one controller's own copy, and may be out of date.");
  else say("live");
}

export function failed(error) {
  failingSince ??= performance.now();
  if (answeredAt && performance.now() - failingSince < QUIET_MS) return say("retrying");
  const shown = answeredAt && ` What you see is from ${answeredAt.toLocaleTimeString()}.`;
  // A browser that does not trust the cluster's CA asks about each controller, and only when it opens one.
  const others = error.cause || error.status ? [] : [...origins].filter(([, origin]) => origin !== location.origin);
  const buttons = others.map(([name, origin]) => h("button", { type: "button", value: origin }, `Open on ${name}`));
  say("lost", h("span", {}, `Not live: ${error.message}.`, shown, " Still trying."), buttons);
}

export function late() {
  if (document.body.dataset.freshness === "lost") return;
  failingSince = -Infinity;
  failed(new Error("the controller is slow to answer"));
}
