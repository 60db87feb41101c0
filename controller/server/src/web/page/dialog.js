// Carries out one action: asks first if it should, sends it, and says how it went.

import { h, patch } from "./dom.js";
import { Refusal, send } from "./link.js";
import { theirs } from "./words.js";

const NOTICE_MS = 6_000;
const notice = document.getElementById("notice");
let noticeTimer;

function announce(words) {
  patch(notice, words);
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => patch(notice), NOTICE_MS);
}

/** For when the screen changes. */
export function closeDialogs() {
  document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
  patch(notice);
}

export const field = (label, attributes) =>
  h("label", { class: "field" }, label, h("input", { autocomplete: "off", spellcheck: "false", required: true, ...attributes }));

/**
 * `request(values)` gives the body for `path` from the form's fields, and `done(values)` the words for success.
 * With no `content` there is nothing to ask, and the dialog opens only to show a failure.
 */
export function perform({ title, content, verb, isDestructive, path, request, done, after }) {
  const failure = h("p", { class: "bad", role: "alert" });
  const go = h("button", { class: isDestructive ? "primary danger" : "primary" }, verb);
  // In a form with no text field the focus starts here, so that a stray Enter changes nothing.
  const back = h("button", { type: "button", click: () => dialog.close() }, "Back");
  const form = h("form", { submit }, h("h2", { id: "question" }, title), content, failure, h("div", { class: "actions" }, back, go));
  const dialog = h("dialog", { class: "panel", "aria-labelledby": "question", close: () => dialog.remove() }, form);
  /** By request. One that is sent again keeps its id, so it takes effect once. */
  const ids = new Map();

  function show() {
    if (dialog.open) return;
    document.body.append(dialog);
    dialog.showModal();
    const text = form.querySelector("[autofocus]");
    (text ?? back).focus();
    text?.select();
  }

  async function submit(event) {
    event?.preventDefault();
    if (go.ariaDisabled) return;
    const values = Object.fromEntries(new FormData(form));
    const body = request(values);
    const key = JSON.stringify(body);
    if (!ids.has(key)) ids.set(key, crypto.randomUUID());
    go.ariaDisabled = "true";
    patch(failure);
    try {
      await send(path, { ...body, request_id: ids.get(key) });
      dialog.close();
      announce(done(values));
      after?.();
    } catch (error) {
      const isRefused = error instanceof Refusal;
      patch(failure, isRefused ? "Refused: " : "It may or may not have been done: ", theirs(error.message), ".",
        !isRefused && " It is safe to try again here.");
      show();
    }
    go.ariaDisabled = null;
  }

  if (content) show();
  else submit();
}
