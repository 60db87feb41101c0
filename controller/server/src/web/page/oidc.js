// Signing in through OpenID Connect. The secrets of a sign-in stay in the tab that began it, so no other can finish it.

import { h } from "./dom.js";

const KEY = "oidc";
const redirect_uri = `${location.origin}/`;

async function ask(step, body) {
  const options = { credentials: "omit", ...(body && { method: "POST", body: JSON.stringify(body) }) };
  const answer = await fetch(`/web/oidc/${step}`, options).then((response) => response.json())
    .catch(() => ({ error: "the controller does not answer" }));
  if (answer.error) throw new Error(answer.error);
  return answer;
}

async function leaveForProvider() {
  const { url, state, code_verifier } = await ask("begin", { redirect_uri });
  sessionStorage.setItem(KEY, JSON.stringify({ state, code_verifier, screen: location.hash }));
  location.assign(url);
}

/** Adds a button to the sign-in form, if the cluster has a provider. `fail` gets an error of the button's. */
export async function offer(fail) {
  const { name } = await ask("provider").catch(() => ({}));
  if (!name) return;
  const click = () => leaveForProvider().catch(fail);
  const button = h("button", { id: "oidc", type: "button", class: "primary", click }, `Sign in with ${name}`);
  document.getElementById("refusal").after(button, h("p", { class: "or faint" }, "or"));
}

/** Whether the address is the provider's answer. */
export const hasAnswer = () => new URLSearchParams(location.search).has("state");

/** Takes that answer out of the address, and gives a session's pass for it. */
export async function finish() {
  const answer = new URLSearchParams(location.search);
  const begun = JSON.parse(sessionStorage.getItem(KEY));
  sessionStorage.removeItem(KEY);
  history.replaceState(null, "", `/${begun?.screen ?? ""}`);
  if (answer.get("state") !== begun?.state) throw new Error("it did not begin in this tab");
  if (!answer.has("code")) throw new Error(`the identity provider answered ${answer.get("error")}`);
  const { secret } = await ask("finish", { code: answer.get("code"), code_verifier: begun.code_verifier, redirect_uri });
  return secret;
}
