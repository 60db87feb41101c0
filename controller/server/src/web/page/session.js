// The token, or a session's pass. It is kept while a tab of this page is open, and is never put in a cookie or an address.

import * as oidc from "./oidc.js";

const KEY = "token";
const LINK = "rackem_link_";
const SESSION = "rackem_session_";
const tabs = new BroadcastChannel("session");
let changed = () => {};

export const token = () => sessionStorage.getItem(KEY);

/** Whether it is a session's pass, and no token that was pasted in. */
export const hasPass = () => token().startsWith(SESSION);

function keep(value, why) {
  if (value) sessionStorage.setItem(KEY, value);
  else sessionStorage.removeItem(KEY);
  changed(why);
}

/** A link's pass stays in the browser's history, so it is short-lived, and good only for this. */
async function redeem(link) {
  try {
    const response = await fetch("/web/v1/session", { headers: { authorization: `Bearer ${link}` }, credentials: "omit" });
    const { secret, error } = await response.json();
    // An old address does not end a session that is still good.
    keep(secret ?? token(), error && `The cluster refused the address: ${error}.`);
  } catch {
    keep(token(), "The controller does not answer. Open the address again.");
  }
}

export function signIn(value) {
  if (!/^[!-~]+$/.test(value)) keep(null, "That has characters that no token has.");
  else if (value.startsWith(LINK)) redeem(value);
  else keep(value);
}

/** For a token that the cluster has refused. */
export const forget = (why) => keep(null, why);

export function signOut() {
  tabs.postMessage({ signOut: true });
  keep(null);
}

/** Signs in if the address has a pass or a token, which it then loses. Says whether it had one. */
export function takeFromAddress() {
  const found = /^#token=([^&]*)&?(.*)$/.exec(location.hash);
  if (!found) return false;
  history.replaceState(null, "", `#${found[2] || "/racks"}`);
  signIn(found[1]);
  return true;
}

/** Opens this screen on another controller, and hands that page the token when it asks. */
export function openOn(origin) {
  const opened = open(`${origin}/${location.hash}`);
  addEventListener("message", ({ source, data }) => {
    if (source === opened && data.wanted) opened.postMessage({ token: token() }, origin);
  });
}

/** `listener` is called now, and whenever the token changes. */
export function begin(listener) {
  changed = listener;
  // A link that is opened in a new tab should not need the token again.
  tabs.onmessage = ({ data }) => {
    if (data.signOut) keep(null);
    else if (data.wanted && token()) tabs.postMessage({ token: token() });
    else if (data.token && !token()) keep(data.token);
  };
  addEventListener("message", ({ source, data }) => {
    if (opener && source === opener && data.token && !token()) signIn(data.token);
  });
  const fail = (error) => keep(token(), `The sign-in failed: ${error.message}.`);
  oidc.offer(fail);
  if (oidc.hasAnswer()) return void oidc.finish().then(keep, fail);
  if (takeFromAddress()) return;
  if (!token()) {
    tabs.postMessage({ wanted: true });
    opener?.postMessage({ wanted: true }, "*");
  }
  changed();
}
