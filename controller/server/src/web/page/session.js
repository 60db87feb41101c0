// The token. It lasts as long as a tab of this page is open, and is never in a cookie or a request's address.

const KEY = "token";
const tabs = new BroadcastChannel("session");
let changed = () => {};

export const token = () => sessionStorage.getItem(KEY);

function keep(value, why) {
  if (value) sessionStorage.setItem(KEY, value);
  else sessionStorage.removeItem(KEY);
  changed(why);
}

export function signIn(value) {
  if (/^[!-~]+$/.test(value)) keep(value);
  else keep(null, "That has characters that no token has.");
}

/** For a token that the cluster has refused. */
export const forget = (why) => keep(null, why);

export function signOut() {
  tabs.postMessage({ signOut: true });
  keep(null);
}

/** Signs in if the address has a token, which it then loses. Says whether it had one. */
export function takeFromAddress() {
  const found = /^#token=([^&]*)&?(.*)$/.exec(location.hash);
  if (!found) return false;
  history.replaceState(null, "", `#${found[2] || "/racks"}`);
  signIn(found[1]);
  return true;
}

/** This screen on another controller, signed in. */
export const addressOn = (origin) => `${origin}/#token=${token()}&${location.hash.slice(1)}`;

/** `listener` is called now, and whenever the token changes. */
export function begin(listener) {
  changed = listener;
  // A link that is opened in a new tab should not need the token again.
  tabs.onmessage = ({ data }) => {
    if (data.signOut) keep(null);
    else if (data.wanted && token()) tabs.postMessage({ token: token() });
    else if (data.token && !token()) keep(data.token);
  };
  if (takeFromAddress()) return;
  if (!token()) tabs.postMessage({ wanted: true });
  changed();
}
