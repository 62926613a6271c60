// The chain from left to right: routes, their branches, the targets that those lead to, and the targets' instances.

import { byId, el, show, svg } from "./dom.js";
import { color, flowName, weight } from "./format.js";

const STATES = { in: "in rotation", "last-resort": "last resort", out: "out" };

/** `taken` is the index of the route that an explained request takes, if there is one. */
export function drawChain(view, taken) {
  const path = view.routes.find((route) => route.index === taken);
  const order = view.targets.map((_, index) => index).sort((a, b) => view.targets[a].flow - view.targets[b].flow);
  const isOffPath = (target) => path && !path.branches.some((branch) => branch.target === target);
  show(
    byId("chain"),
    half(
      ["Router", "Splitter"],
      view.routes.map((route) => routeRow(view, route, path && route !== path)),
      view.routes_left_out > 0 && el("p.note", `${view.routes_left_out} more routes come before the last. pointsman chain prints them all.`),
    ),
    half(["Resolver", "Instances"], order.map((index) => targetRow(view, index, isOffPath(index)))),
  );
  drawTracks(view);
}

const half = (titles, ...rows) => el("div.half", el("div.row", titles.map((title) => el("h2", title))), el("div.rows", rows));
const notes = (lines) => lines.filter(Boolean).map((line) => el("div.note", line));

function routeRow(view, route, isFaded) {
  const [, number, conditions] = route.title.match(/^(?:(route \d+): )?(.*)$/s);
  return el("div.row.route", { class: isFaded && "faded" },
    el("div.node", number && el("div.note", number), el("div.name", conditions), notes(route.notes)),
    el("div.branches", route.branches.map((branch) => branchNode(view, branch))),
  );
}

function branchNode(view, { kind, share, target, notes: lines }) {
  const flow = view.targets[target]?.flow;
  return el(`div.branch.${kind}`, { class: flow == null ? "bad" : color(flow) },
    el("b", kind === "failover" ? "failover" : weight(share)),
    flow != null && el("span", flowName(view, view.flows[flow])),
    notes(lines),
  );
}

function targetRow(view, index, isFaded) {
  const { seen, flow, in: inRotation, of } = view.targets[index];
  const leftOut = of - seen.instances.length;
  return el(`div.row.target.${color(flow)}`, { class: isFaded && "faded", "data-target": index },
    el("div.node",
      el("div.name", el("i.swatch"), flowName(view, view.flows[flow]), el("span.note", seen.datacenter)),
      seen.filter && el("code.note", seen.filter),
      notes([seen.only_passing && "only passing", seen.balancing !== "round_robin" && seen.balancing]),
    ),
    el("div.instances",
      seen.instances.map(instance),
      leftOut > 0 && el("div.note", `and ${leftOut} more`),
      inRotation < Math.max(of, 1) && el("div.note", { class: inRotation ? "warn" : "bad" }, of ? `${inRotation} of ${of} in rotation` : "no instance"),
    ),
  );
}

export function instance({ id, address, state, why }) {
  const title = `${address ?? id}: ${STATES[state]}, ${why}`;
  return el(`div.instance.${state}`, { title }, el("i.lamp"), el("span", id, state !== "in" && el("span.note", why)));
}

/** Joins the boxes where the browser has put them. A track is as wide as its share. */
function drawTracks(view) {
  const [chain, canvas] = [byId("chain"), byId("tracks")];
  const origin = canvas.getBoundingClientRect();
  const edge = (element, side) => {
    const box = element.getBoundingClientRect();
    return [box[side] - origin.left, box.top + box.height / 2 - origin.top];
  };
  const track = (from, to, classes, width) => {
    const [[x1, y1], [x2, y2]] = [edge(from, "right"), edge(to, "left")];
    const middle = (x1 + x2) / 2;
    const d = `M${x1} ${y1}C${middle} ${y1} ${middle} ${y2} ${x2} ${y2}`;
    return x2 > x1 && svg("path", { d, class: classes.filter(Boolean).join(" "), "stroke-width": width });
  };
  const fade = (row) => row.classList.contains("faded") && "faded";
  const ofRoute = (row, route) => view.routes[route].branches.map(({ kind, share, target }, index) => {
    const branch = row.lastChild.children[index];
    const end = chain.querySelector(`[data-target="${target}"] .node`);
    const carries = kind === "split" && share > 0;
    const style = [[end ? color(view.targets[target].flow) : "bad", !carries && "unused", fade(row)], carries ? 2 + 14 * share : 1.5];
    return [kind !== "failover" && track(row.firstChild, branch, ...style), end && track(branch, end, ...style)];
  });
  const ofTarget = (row) => track(row.firstChild, row.lastChild, [color(view.targets[row.dataset.target].flow), fade(row)], 2);
  show(canvas, [...chain.querySelectorAll(".route")].map(ofRoute), [...chain.querySelectorAll(".target")].map(ofTarget));
}
