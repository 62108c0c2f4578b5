// One frame's image with its points. The image is scaled to the lens's size.

const MAX_ZOOM = 40;

class OverlayView extends InteractiveCanvas {
  zoom = 1;
  /** The point of the image at the canvas's centre, as fractions of its size. */
  centre = [0.5, 0.5];

  constructor(canvas, colours, depthRangeM, onZoom) {
    super(canvas);
    Object.assign(this, { colours, depthRangeM, onZoom });
  }

  /** `content` has image, points, lens, pose, colouring, edgesOnly, size and opacity. */
  show(content) {
    this.content = content;
    this.projections = projectPoints(content.points.xyz, content.lens, content.pose);
    this.canvas.style.setProperty("--aspect", content.lens.width / content.lens.height);
    content.image.decode().then(() => this.requestDraw());
    this.requestDraw();
  }

  /** Return CSS pixels for each image pixel, and where the image's top left corner is. */
  getPlacement() {
    const { width, height } = this.content.lens;
    const scale = this.zoom * Math.min(this.width / width, this.height / height);
    const limits = [this.width / width, this.height / height].map((ratio) => Math.min(ratio / scale, 1) / 2);
    this.centre = this.centre.map((value, axis) => clampValue(value, limits[axis], 1 - limits[axis]));
    return {
      scale,
      left: this.width / 2 - this.centre[0] * width * scale,
      top: this.height / 2 - this.centre[1] * height * scale,
    };
  }

  drag(dx, dy) {
    if (!this.content) return;
    const { scale } = this.getPlacement(), { width, height } = this.content.lens;
    this.centre = [this.centre[0] - dx / (scale * width), this.centre[1] - dy / (scale * height)];
    this.requestDraw();
  }

  zoomBy(factor, x, y) {
    const zoom = clampValue(this.zoom * factor, 1, MAX_ZOOM);
    if (zoom === this.zoom) return factor > 1;
    const shift = 1 - zoom / this.zoom;
    this.zoom = zoom;
    this.drag(shift * (x - this.width / 2), shift * (y - this.height / 2));
    this.canvas.classList.toggle("zoomed", zoom > 1);
    this.onZoom(zoom);
    return true;
  }

  draw(context) {
    if (!this.content) return;
    const { image, points, lens, colouring, edgesOnly, size, opacity } = this.content;
    const { scale, left, top } = this.getPlacement();
    const side = edgesOnly ? size + 1 : size;
    const [nearM, farM] = this.depthRangeM;
    context.drawImage(image, left, top, scale * lens.width, scale * lens.height);
    for (let index = 0; index < points.isEdge.length; index++) {
      const range = this.projections[3 * index + 2];
      if (Number.isNaN(range) || (edgesOnly && !points.isEdge[index])) continue;
      const level = colouring === "intensity"
        ? points.intensity[index] / 255
        : 1 - clampValue(Math.log(range / nearM) / Math.log(farM / nearM), 0, 1);
      const x = left + scale * (this.projections[3 * index] + 0.5);
      const y = top + scale * (this.projections[3 * index + 1] + 0.5);
      this.layer.addPoint(x, y, range, side, this.colours, 3 * Math.round(20 + 220 * level));
    }
    context.globalAlpha = opacity;
    this.layer.paint(context);
  }
}
