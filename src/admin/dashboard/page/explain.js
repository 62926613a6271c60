// Asks the proxy why a request would go where it goes, and shows the answer.

import { instance } from "./chain.js";
import { byId, el, show } from "./dom.js";
import { weight } from "./format.js";

/** Returns the explanation, or null if there is none. */
export async function explain(form) {
  const field = (name) => form.elements[name].value.trim();
  try {
    const headers = field("headers").split("\n").filter((line) => line.trim()).map(header);
    const body = JSON.stringify({ method: field("method"), url: field("url"), headers, caller: field("caller") || null });
    const reply = await fetch("explain", { method: "POST", headers: { "content-type": "application/json" }, body });
    if (!reply.ok) throw new Error(await reply.text());
    const explanation = await reply.json();
    show(byId("answer"), answer(explanation));
    return explanation;
  } catch (error) {
    show(byId("answer"), el("p.bad", error.message));
    return null;
  }
}

function header(line) {
  const colon = line.indexOf(":");
  if (colon < 1) throw new Error(`Write the header “${line}” as Name: value`);
  return [line.slice(0, colon).trim(), line.slice(colon + 1).trim()];
}

const step = (tag, tone, ...content) => el("li", el("span.tag", { class: tone }, tag), el("div", content));
const note = (text) => el("div.note", text);

function answer({ request, caller, service, version, listener, ...way }) {
  return [
    el("p", el("b", request), caller && ` from ${caller}`, ` to ${service} `, el("span.note", `config ${version}`)),
    listener && note(listener),
    steps(way),
  ];
}

function steps({ missed, route, refusal }) {
  return el("ol",
    missed.map(({ index, conditions, why }) => step("missed", "muted", `route ${index}: ${conditions}`, note(why))),
    route ? taken(route) : step("refused", "bad", refusal ?? "no route matches"),
  );
}

function taken({ index, conditions, actions, rewritten_path, pinned, splits, rule }) {
  const remarks = [rule?.name, ...actions, rule?.answer && `the proxy answers ${rule.answer}`, rewritten_path && `the path becomes ${rewritten_path}`, pinned && "the sticky value decides the split"];
  return [step("matched", "good", el("b", `route ${index}: ${conditions}`), remarks.filter(Boolean).map(note)), splits.map(split), rule?.backends.map(backend)];
}

function backend({ name, chance, actions, answer: own, onward }) {
  return step(weight(chance / 100), "plain", `backend ${name}`, actions.map(note), own && note(`the proxy answers ${own}`), onward && steps(onward));
}

function split({ weight: configured, chance, actions, targets, intention }) {
  const target = ({ service, subset, datacenter, serving, instances }, index) => [
    el("div", index > 0 && "failover to ", subset && `subset ${subset} of `, `${service} in ${datacenter}`, index > 0 && serving && ", in use"),
    el("div.instances", instances.map(instance)),
  ];
  return step(weight(chance / 100), "plain",
    targets.map(target),
    Math.abs(chance - configured) >= 0.1 && note(`its weight is ${configured}%`),
    actions.map(note),
    !targets.some((target) => target.serving) && el("div.bad", "no usable instance: a request that comes here fails"),
    intention && el("div.note",
      el("b", { class: intention.allowed ? "good" : "bad" }, intention.allowed ? "allowed" : "denied"),
      intention.intention && ` by ${intention.intention}`,
      `: ${intention.why}`,
    ),
  );
}
