// Chooses the screen from the address, and shows the sign-in form when there is no token.

import * as budgets from "./budgets.js";
import { caller, identify } from "./caller.js";
import * as controllers from "./controllers.js";
import { closeDialogs } from "./dialog.js";
import { h, patch } from "./dom.js";
import * as events from "./events.js";
import * as freshness from "./freshness.js";
import * as finished from "./history.js";
import * as job from "./job.js";
import { Refusal, learn, poll, send } from "./link.js";
import * as node from "./node.js";
import * as queue from "./queue.js";
import * as racks from "./racks.js";
import * as reservations from "./reservations.js";
import * as session from "./session.js";
import { message, printable, zone } from "./words.js";

const SCREENS = new Map(Object.entries({
  racks, node, queue, mine: { open: queue.openMine }, job, history: finished, events, reservations, budgets, controllers,
}));
/** The entry in the menu for a screen that has none of its own. */
const PARENTS = { job: "queue", node: "racks" };
const LIVE_MS = 1_500;
/** The controllers hash their states to answer. */
const MEMBERS_MS = 300_000;
const MISSING_MEMBER_MS = 20_000;
const CALLER_MS = 60_000;

const [main, nav, form] = ["main", "nav", "#sign-in"].map((selector) => document.querySelector(selector));
const part = (id) => document.getElementById(id);
let signedIn = new AbortController();
let onScreen = new AbortController();

function open() {
  onScreen.abort();
  onScreen = new AbortController();
  freshness.reset();
  main.replaceChildren();
  closeDialogs();
  if (!caller) return;

  const [, named, id, query] = /^#?\/?([^/?]*)\/?([^?]*)\??(.*)$/.exec(location.hash);
  const name = SCREENS.has(named) ? named : "racks";
  for (const link of nav.children) {
    link.ariaCurrent = link.hash === `#/${PARENTS[name] ?? name}` ? "page" : null;
  }
  const { signal } = onScreen;
  const [problem, root] = [h("p", { class: "panel empty", hidden: true }), h("div", { id: name })];
  main.append(problem, root);
  let reading = new AbortController();

  /** Keeps the screen up to date from `path`, in place of any path before. */
  function watch(path, draw, every = LIVE_MS) {
    reading.abort();
    reading = new AbortController();
    const show = (found, isNew) => {
      problem.hidden = true;
      freshness.answered(found.stale);
      return draw(found, isNew);
    };
    const fail = (error) => {
      if (!(error instanceof Refusal) || error.status === 429) return freshness.failed(error);
      freshness.answered(false);
      problem.hidden = false;
      patch(problem, message(error.message));
    };
    poll(path, { show, fail, late: freshness.late, every, signal: AbortSignal.any([signal, reading.signal]) });
  }

  /** Puts the screen's settings in the address, so that it can be reloaded or passed on. */
  function remember(settings) {
    const given = new URLSearchParams(Object.entries(settings).filter(([, value]) => value)).toString();
    history.replaceState(null, "", `#/${name}${given && `?${given}`}`);
  }

  const title = (text) => void (document.title = `${printable(text)} · rackem`);
  SCREENS.get(name).open({ root, id, settings: new URLSearchParams(query), watch, remember, title, signal });
}

/** The other controllers must be known before they are needed. */
function followCluster(signal) {
  const show = (found) => {
    learn(found.controllers);
    return found.controllers.every((one) => one.origin) ? MEMBERS_MS : MISSING_MEMBER_MS;
  };
  const fail = (error) => (error.status === 403 ? Infinity : null);
  poll("controllers", { show, fail, every: LIVE_MS, signal });
}

/** No screen opens until the caller is known. */
function followCaller(signal) {
  const show = (found) => {
    const isFirst = !caller;
    identify(found);
    if (isFirst) open();
    return CALLER_MS;
  };
  const fail = (error) => {
    if (error.status === 403) session.forget(`The cluster refused the token: ${error.message}.`);
    else if (!caller) freshness.failed(error);
  };
  poll("caller", { show, fail, every: LIVE_MS, signal });
}

/** The browser forgets the pass at once, even if no controller answers. */
function signOut() {
  const warn = (error) => {
    // A pass that is refused has ended already.
    if (error.status === 401) return;
    patch(part("refusal"), "This browser has forgotten the session, but the cluster has not ended it: ", message(error.message), ".");
  };
  if (session.hasPass()) send("sign-out", {}).catch(warn);
  session.signOut();
}

patch(part("zone"), `Times are in ${zone()}.`);
session.begin((why) => {
  part("loading").hidden = true;
  signedIn.abort();
  signedIn = new AbortController();
  const hasToken = Boolean(session.token());
  main.hidden = nav.hidden = part("session").hidden = part("zone").hidden = !hasToken;
  form.hidden = hasToken;
  form.reset();
  patch(part("refusal"), why && message(why));
  identify(null);
  open();
  if (hasToken) {
    followCaller(signedIn.signal);
    return followCluster(signedIn.signal);
  }
  document.title = "Sign in · rackem";
  part("token").focus();
});

form.addEventListener("submit", (event) => {
  event.preventDefault();
  session.signIn(part("token").value.trim());
});
part("sign-out").addEventListener("click", signOut);
addEventListener("hashchange", () => {
  if (session.takeFromAddress()) return;
  open();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
addEventListener("keydown", (event) => {
  const search = main.querySelector("[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input")) return;
  event.preventDefault();
  search.select();
});
