// What the two canvases share: a depth-tested point layer, gestures, and redrawing.

const MAX_PIXEL_RATIO = 2;

function clampValue(value, minimum, maximum) {
  return Math.min(Math.max(value, minimum), maximum);
}

/** Square points with a depth test. Arguments are in CSS pixels. */
class PointLayer {
  #canvas = document.createElement("canvas");

  clear({ width, height }, pixelRatio) {
    if (this.image?.width !== width || this.image.height !== height) {
      Object.assign(this.#canvas, { width, height });
      this.image = new ImageData(width, height);
      this.depths = new Float32Array(width * height);
    }
    this.pixelRatio = pixelRatio;
    this.image.data.fill(0);
    this.depths.fill(Infinity);
  }

  /** The colour is the three values of `colours` from `colourOffset`. */
  addPoint(x, y, depth, size, colours, colourOffset) {
    const { image: { width, height, data }, depths, pixelRatio } = this;
    const side = Math.max(Math.round(size * pixelRatio), 1);
    const left = Math.round(x * pixelRatio - side / 2), top = Math.round(y * pixelRatio - side / 2);
    for (let row = Math.max(top, 0); row < Math.min(top + side, height); row++) {
      for (let column = Math.max(left, 0); column < Math.min(left + side, width); column++) {
        const index = row * width + column;
        if (depth >= depths[index]) continue;
        depths[index] = depth;
        data[4 * index] = colours[colourOffset];
        data[4 * index + 1] = colours[colourOffset + 1];
        data[4 * index + 2] = colours[colourOffset + 2];
        data[4 * index + 3] = 255;
      }
    }
  }

  paint(context) {
    this.#canvas.getContext("2d").putImageData(this.image, 0, 0);
    context.drawImage(this.#canvas, 0, 0, this.image.width / this.pixelRatio, this.image.height / this.pixelRatio);
  }
}

/**
 * A canvas with mouse, touch and keyboard gestures.
 * A subclass has `draw(context)`, `drag(dx, dy, isSecondary)` and `zoomBy(factor, x, y)`.
 * `zoomBy` returns whether it used the gesture; if not, the wheel scrolls the page.
 */
class InteractiveCanvas {
  layer = new PointLayer();
  #pointers = new Map();
  #isDrawPending = false;

  constructor(canvas) {
    this.canvas = canvas;
    canvas.addEventListener("pointerdown", (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, [event.offsetX, event.offsetY]);
    });
    canvas.addEventListener("lostpointercapture", (event) => this.#pointers.delete(event.pointerId));
    canvas.addEventListener("pointermove", (event) => this.#handleMove(event));
    canvas.addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
    canvas.addEventListener("keydown", (event) => this.#handleKey(event));
    canvas.addEventListener("dblclick", (event) => this.zoomBy(2, event.offsetX, event.offsetY));
    new ResizeObserver(() => this.requestDraw()).observe(canvas);
  }

  get width() {
    return this.canvas.clientWidth;
  }

  get height() {
    return this.canvas.clientHeight;
  }

  zoomAtCentre(factor) {
    this.zoomBy(factor, this.width / 2, this.height / 2);
  }

  requestDraw() {
    if (this.#isDrawPending) return;
    this.#isDrawPending = true;
    requestAnimationFrame(() => {
      this.#isDrawPending = false;
      if (!this.width || !this.height) return;
      const pixelRatio = clampValue(devicePixelRatio, 1, MAX_PIXEL_RATIO);
      this.canvas.width = Math.round(pixelRatio * this.width);
      this.canvas.height = Math.round(pixelRatio * this.height);
      const context = this.canvas.getContext("2d");
      context.scale(pixelRatio, pixelRatio);
      this.layer.clear(this.canvas, pixelRatio);
      this.draw(context);
    });
  }

  acceptsWheel() {
    return true;
  }

  #handleMove(event) {
    const previous = this.#pointers.get(event.pointerId);
    if (!previous) return;
    const current = [event.offsetX, event.offsetY];
    const other = [...this.#pointers.values()].find((position) => position !== previous);
    this.#pointers.set(event.pointerId, current);
    const [dx, dy] = current.map((value, axis) => (value - previous[axis]) / this.#pointers.size);
    this.drag(dx, dy, Boolean(other) || event.shiftKey);
    if (other) {
      const [before, after] = [previous, current].map(([x, y]) => Math.hypot(x - other[0], y - other[1]) || 1);
      this.zoomBy(after / before, (current[0] + other[0]) / 2, (current[1] + other[1]) / 2);
    }
  }

  #handleWheel(event) {
    if (!event.ctrlKey && !this.acceptsWheel()) return;
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1) * (event.ctrlKey ? 4 : 1);
    if (this.zoomBy(2 ** clampValue(-pixels / 250, -1, 1), event.offsetX, event.offsetY)) event.preventDefault();
  }

  #handleKey(event) {
    const step = { ArrowLeft: [40, 0], ArrowRight: [-40, 0], ArrowUp: [0, 40], ArrowDown: [0, -40] }[event.key];
    const factor = { "+": 1.5, "=": 1.5, "-": 1 / 1.5 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey || !(step || factor)) return;
    event.preventDefault();
    if (step) this.drag(...step, event.shiftKey);
    else this.zoomAtCentre(factor);
  }
}
