// A choice is the image's label from now on, or "" to leave it out. An image may be on several cards.
const review = data.review, classes = new Map(review.classes), cards = [];
const shown = (label) => (label === "[]" ? "no tags" : classes.get(label) ?? label);
let choices = new Map(), isRemembered = true;

function recall() {
  try {
    choices = new Map(JSON.parse(localStorage.getItem(review.key)) ?? []);
  } catch {
    isRemembered = false;
  }
}

function choose(card, label) {
  if (isRemembered) recall(); // The page may be open in another tab too.
  if (label === undefined) choices.delete(card.item.name);
  else choices.set(card.item.name, label);
  try {
    localStorage.setItem(review.key, JSON.stringify([...choices]));
  } catch {
    isRemembered = false;
  }
  refresh();
}

function refresh() {
  for (const { item, node, verdict } of cards) {
    const label = choices.get(item.name);
    node.dataset.state = label === undefined ? "open" : label === item.label ? "kept" : label ? "changed" : "dropped";
    verdict.textContent = { open: "", kept: "Kept", dropped: "Dropped", changed: `Now ${shown(label)}` }[node.dataset.state];
  }
  const names = new Set(cards.map(({ item }) => item.name)), decided = [...names].filter((name) => choices.has(name));
  byId("progress").textContent = `${decided.length} of ${names.size} decided, ${corrections().size} corrections`
    + (isRemembered ? "" : ". This browser forgets them on a reload, so save often.");
}

function corrections() {
  const rows = new Map(review.earlier);
  for (const { item } of cards) {
    if (choices.has(item.name) && choices.get(item.name) !== item.label) rows.set(item.name, choices.get(item.name));
  }
  return rows;
}

function isValid(label) {
  const parts = label.split("|").map((part) => part.trim());
  if (review.kind === "numbers") return parts.length === classes.size && parts.some(Boolean) && !parts.some(isNaN);
  return classes.has(label) || (review.kind === "tags" && (label === "[]" || parts.every((tag) => classes.has(tag))));
}

function reviewCard(item, suggests) {
  const card = { item, verdict: element("button", { className: "verdict", title: "Undo (U)", onclick: () => choose(card) }) };
  const decide = (label) => {
    choose(card, label);
    move(card, 1);
  };
  const input = element("input", { hidden: true, ariaLabel: "New label", placeholder: "Type it, then Enter" });
  input.setAttribute("list", "classes");
  input.oninput = () => input.setCustomValidity("");
  input.onblur = () => (input.hidden = true);
  input.onkeydown = (event) => {
    event.stopPropagation();
    if (event.key === "Escape") {
      input.value = "";
      card.node.focus();
    }
    if (event.key === "Enter") submit();
  };
  input.onchange = () => isValid(input.value.trim()) && submit();
  function submit() {
    if (isValid(input.value.trim())) return decide(input.value.trim());
    const several = { tags: " Put | between tags, or [] for none.", numbers: " Give a number for each, with | between them." };
    input.setCustomValidity(`The ${review.kind} are ${[...classes.keys()].slice(0, 10).join(", ")}.${several[review.kind] ?? ""}`);
    input.reportValidity();
  }
  function change() {
    input.value = review.kind === "classes" ? "" : choices.get(item.name) || item.label;
    input.hidden = false;
    input.focus();
  }
  const actions = {
    ...(suggests && { Accept: () => decide(item.suggested) }),
    Keep: () => decide(item.label),
    Change: change,
    Drop: () => decide(""),
  };
  const keys = { u: () => choose(card), arrowright: () => move(card, 1), arrowleft: () => move(card, -1) };
  for (const [name, action] of Object.entries(actions)) keys[name[0].toLowerCase()] = action;
  card.press = (key) => keys[key];
  card.node = element("article", { className: "card", tabIndex: 0 },
    element("div", { className: "photos" }, picture(item.photo, item.name), card.verdict),
    fact(item.split, shown(item.label)), suggests && fact("suggested", shown(item.suggested), "suggested"), fileName(item.name),
    element("div", { className: "actions" }, ...Object.entries(actions).map(([name, onclick]) => element("button", { onclick, tabIndex: -1 }, name))),
    input);
  cards.push(card);
  return card.node;
}

function move(card, step) {
  const { node } = cards[cards.indexOf(card) + step] ?? card;
  node.focus({ preventScroll: true });
  node.scrollIntoView({ block: "nearest" });
}

// With no card in focus, the first key only goes to the first open one: nobody should decide on an unseen image.
document.onkeydown = (event) => {
  const own = cards.find(({ node }) => node.contains(document.activeElement));
  const card = own ?? cards.find(({ node }) => node.dataset.state === "open") ?? cards[0];
  const action = !(event.ctrlKey || event.metaKey || event.altKey) && card?.press(event.key.toLowerCase());
  if (!action) return;
  event.preventDefault();
  if (own) action();
  else move(card, 0);
};

function save() {
  // As in our other CSV files, an apostrophe keeps a spreadsheet from running a cell as a formula.
  const spelt = (text) => text.replace(/\p{Surrogate}/gu, (byte) => `\\u${byte.charCodeAt(0).toString(16)}`); // Not UTF-8.
  const cell = (text) => `"${spelt(text).replace(/^(?=[-=+@])/, "'").replaceAll('"', '""')}"`;
  const lines = ["name,label", ...[...corrections()].map((row) => row.map(cell).join(",")), ""];
  const href = URL.createObjectURL(new Blob([lines.join("\n")], { type: "text/csv" }));
  element("a", { href, download: "corrections.csv" }).click();
}

byId("labels").append(...review.labels.map((item) => reviewCard(item, true)));
byId("pairs").append(...review.pairs.map(({ images, similarity }) =>
  element("div", { className: "pair", title: `Similarity ${similarity}` }, ...images.map((item) => reviewCard(item, false)))));
if (review.kind !== "numbers") for (const [value, label] of classes) byId("classes").append(element("option", { value, label }));
if (review.canSave) byId("save").onclick = save;
recall();
refresh();
