"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

// Names only ever become text nodes and properties, and never markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}
const picture = (place, title) => element("img", { src: data.pictures[place], alt: title, title, loading: "lazy" });
const fact = (title, text, className = "") => element("p", { className }, element("span", {}, title), element("b", { title: text }, text));
const fileName = (name) => element("p", { className: "file", title: name }, element("bdi", {}, name));

function galleryCard(card) {
  const nearest = (card.nearest ?? []).map((other) =>
    element("figure", {}, picture(other.photo, other.name), element("figcaption", { title: other.truth }, other.truth)));
  return element("article", { className: "card" },
    element("div", { className: "photos" }, picture(card.photo, card.name),
      "heat" in card && Object.assign(picture(card.heat, `Heat map of ${card.answer}`), { className: "heat" })),
    fact("is", card.truth), fact("model", card.answer, card.wrong ? "wrong" : ""), fileName(card.name),
    nearest.length > 0 && element("p", { className: "hint" }, "Nearest in training"),
    nearest.length > 0 && element("div", { className: "nearest" }, ...nearest));
}

function openGroup(number) {
  const { title, size, cards } = data.groups[number];
  byId("group-title").textContent = title;
  byId("group-size").textContent = `${cards.length < size ? `${cards.length} of ` : ""}${size} image${size === 1 ? "" : "s"}.`;
  byId("cards").replaceChildren(...cards.map(galleryCard));
  byId("cards").scrollTop = 0;
  byId("back").hidden = number === 0;
  for (const button of document.querySelectorAll("td button")) button.ariaPressed = button.dataset.group === `${number}`;
}

for (const button of document.querySelectorAll("[data-group]")) {
  button.onclick = () => {
    openGroup(Number(button.dataset.group));
    byId("group-title").scrollIntoView({ block: "nearest" });
  };
}
if (data.groups.length) openGroup(0);
