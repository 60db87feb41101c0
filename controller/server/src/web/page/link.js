// Talking to whichever controller answers: reading again and again, and sending actions.

import { forget, token } from "./session.js";

const PATIENCE_MS = 10_000;
const LATE_MS = 5_000;
/** A slow answer is asked for less often, so that open pages take a bounded part of the leader's time. */
const REST_FACTOR = 4;
const LONGEST_REST_MS = 15_000;

/** Each controller's origin, by name. One that has stopped answering keeps its place. */
export const origins = new Map();
let current = location.origin;
let skew = 0;

/** By the controller's clock. */
export const now = () => Date.now() + skew;

export const answering = () => current;

export function learn(controllers) {
  for (const name of origins.keys()) {
    if (!controllers.some((one) => one.name === name)) origins.delete(name);
  }
  controllers.filter((one) => one.origin).forEach((one) => origins.set(one.name, one.origin));
}

/** An answer that another controller would give too. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function ask(origin, path, known, signal) {
  const headers = { authorization: `Bearer ${token()}`, ...(known && { "if-none-match": known.tag }) };
  const inTime = AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]);
  const response = await fetch(`${origin}/web/v1/${path}`, { headers, signal: inTime, credentials: "omit" })
    .catch(() => Promise.reject(new Error("no controller answers")));
  // The header is in whole seconds.
  const ahead = Date.parse(response.headers.get("date")) - Date.now();
  skew = Math.abs(ahead) > 5_000 ? ahead : 0;
  if (response.status === 304) return known;
  if (response.ok) return { tag: response.headers.get("etag"), found: await response.json() };
  throw await errorOf(response);
}

async function errorOf(response) {
  const { error } = await response.json().catch(() => ({ error: `the answer has status ${response.status}` }));
  return response.status < 500 ? new Refusal(response.status, error) : new Error(error, { cause: response.status });
}

const candidates = () => new Set([current, location.origin, ...origins.values()]);

/** It tries one controller after another, so `body` needs a request id unless a repeat is harmless. */
export async function send(path, body) {
  const headers = { authorization: `Bearer ${token()}`, "content-type": "application/json" };
  const request = { method: "POST", headers, body: JSON.stringify(body), credentials: "omit" };
  let failure = new Error("no controller answers");
  for (const origin of candidates()) {
    const response = await fetch(`${origin}/web/v1/${path}`, { ...request, signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => null);
    if (response?.ok) return;
    if (response) failure = await errorOf(response);
    if (failure instanceof Refusal) break;
  }
  throw failure;
}

/** A controller that is cut off gives a stale answer, so the others are tried before that is taken. */
async function read(path, known, signal) {
  let stale, failure;
  for (const origin of candidates()) {
    try {
      const answer = await ask(origin, path, known, signal);
      if (!stale || !answer.found.stale) current = origin;
      if (!answer.found.stale) return answer;
      stale ??= answer;
    } catch (error) {
      if (error instanceof Refusal || signal.aborted) throw error;
      if (!failure?.cause) failure = error;
    }
  }
  if (stale) return stale;
  throw failure;
}

/** Until the time has passed and the page can be seen. */
async function rest(milliseconds, signal) {
  await new Promise((resolve) => setTimeout(resolve, milliseconds));
  while (document.hidden && !signal.aborted) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

/**
 * Reads `path`, or what that function gives each time, until `signal` aborts.
 * `show(found, isNew)` gets each answer and `fail(error)` each failure.
 * Either may return the milliseconds until the next read, in place of `every`; Infinity is never.
 * `late()` is called when a read has gone unanswered for a while.
 */
export async function poll(path, { show, fail, late, every, signal }) {
  let known;
  while (!signal.aborted) {
    const began = performance.now();
    const timer = setTimeout(() => late?.(), LATE_MS);
    const answer = await read(typeof path === "function" ? path() : path, known, signal).catch((error) => error);
    clearTimeout(timer);
    if (signal.aborted) return;
    if (answer.status === 401) return forget(`The cluster refused the token: ${answer.message}.`);
    const failed = answer instanceof Error;
    const wanted = (failed ? fail(answer) : show(answer.found, answer !== known)) ?? every;
    if (wanted === Infinity) return;
    if (!failed) known = answer;
    const toll = failed || answer.found.stale ? 0 : (performance.now() - began) * REST_FACTOR;
    await rest(Math.max(wanted, Math.min(toll, LONGEST_REST_MS)), signal);
  }
}
