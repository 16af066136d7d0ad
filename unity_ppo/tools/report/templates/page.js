for (const checkbox of document.querySelectorAll("nav input")) {
  checkbox.addEventListener("change", () => {
    for (const element of document.querySelectorAll(`[data-run="${checkbox.value}"]`)) {
      element.classList.toggle("hidden", !checkbox.checked);
    }
  });
}

for (const figure of document.querySelectorAll("figure")) {
  const [svg, cursor, output] = ["svg", ".cursor", "output"].map((selector) => figure.querySelector(selector));
  svg.addEventListener("pointermove", (event) => {
    const pointer = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    let nearest = { distance: Infinity };
    for (const line of svg.querySelectorAll("[data-run]:not(.hidden)")) {
      [...line.querySelector("polyline").points].forEach((point, index) => {
        const distance = Math.hypot(point.x - pointer.x, point.y - pointer.y);
        if (distance < nearest.distance) nearest = { distance, line, point, index };
      });
    }
    if (!nearest.line) return;
    const { name, labels } = nearest.line.dataset;
    output.textContent = `${name}: ${labels.split("|")[nearest.index]}`;
    cursor.setAttribute("cx", nearest.point.x);
    cursor.setAttribute("cy", nearest.point.y);
    cursor.style.visibility = "visible";
  });
  svg.addEventListener("pointerleave", () => {
    output.textContent = "";
    cursor.style.visibility = "hidden";
  });
}
