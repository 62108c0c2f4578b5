// Poses and camera models. A pose is the rows of a rigid 4 × 4 matrix; the last may be missing.
// A body frame has x forward, y left and z up.

const RAD_PER_DEG = Math.PI / 180;
const IDENTITY_POSE = buildPose([0, 0, 0], [0, 0, 0]);

/** Return the pose with the rotation Rz(yaw)·Ry(pitch)·Rx(roll). */
function buildPose([x, y, z], rpyDeg) {
  const [sr, sp, sy] = rpyDeg.map((angle) => Math.sin(angle * RAD_PER_DEG));
  const [cr, cp, cy] = rpyDeg.map((angle) => Math.cos(angle * RAD_PER_DEG));
  return [
    [cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr, x],
    [sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr, y],
    [-sp, cp * sr, cp * cr, z],
  ];
}

/** Return the arguments of `buildPose`. At a pitch of ±90°, roll is 0. */
function decomposePose(pose) {
  const pitchCosine = Math.hypot(pose[2][1], pose[2][2]);
  const roll = pitchCosine > 1e-9 ? Math.atan2(pose[2][1], pose[2][2]) : 0;
  const [x, y] = pose.map((row) => row[1] * Math.cos(roll) - row[2] * Math.sin(roll));
  const anglesRad = [roll, Math.atan2(-pose[2][0], pitchCosine), Math.atan2(-x, y)];
  return { xyzM: getColumn(pose, 3), rpyDeg: anglesRad.map((angle) => angle / RAD_PER_DEG) };
}

function getColumn(pose, index) {
  return [pose[0][index], pose[1][index], pose[2][index]];
}

function computeDot(first, second) {
  return first[0] * second[0] + first[1] * second[1] + first[2] * second[2];
}

function composePoses(aFromB, bFromC) {
  return aFromB.slice(0, 3).map((row) =>
    [0, 1, 2, 3].map((index) => computeDot(row, getColumn(bFromC, index)) + (index === 3 ? row[3] : 0)),
  );
}

function invertPose(pose) {
  const axes = [0, 1, 2].map((index) => getColumn(pose, index));
  return axes.map((axis) => [...axis, -computeDot(axis, getColumn(pose, 3))]);
}

function transformPoint(pose, point) {
  return [0, 1, 2].map((index) => computeDot(pose[index], point) + pose[index][3]);
}

/** Return the coefficients of any lens as those of Mei's model with OpenCV's full polynomial. */
function expandDistortion({ model, distortion = [] }) {
  if (model === "fisheye") return { radial: distortion };
  const xi = model === "mei" ? distortion[0] : 0;
  const [k1 = 0, k2 = 0, p1, p2, k3 = 0, ...others] = distortion.slice(model === "mei" ? 1 : 0);
  return { xi, radial: [k1, k2, k3], divisor: others.slice(0, 3), p1, p2, prism: others.slice(3) };
}

function evaluatePolynomial(coefficients, s) {
  let total = 0;
  for (let index = coefficients.length - 1; index >= 0; index--) total = (total + coefficients[index]) * s;
  return total + 1;
}

/**
 * Return u, v and the range of each LiDAR point, from a camera whose body frame is at `pose`.
 * Pixel centres have whole coordinates. The range is NaN for a point outside the image.
 */
function projectPoints(xyz, lens, pose) {
  const { xi = 0, radial, divisor = [], p1 = 0, p2 = 0, prism = [] } = expandDistortion(lens);
  const [s1 = 0, s2 = 0, s3 = 0, s4 = 0] = prism;
  const [fx, fy, cx, cy] = lens.intrinsics;
  const [forward, left, up] = invertPose(pose);
  const minCosine = Math.cos(lens.maxAngleRad);
  const projections = new Float32Array(xyz.length).fill(NaN);
  for (let offset = 0; offset < xyz.length; offset += 3) {
    const a = xyz[offset], b = xyz[offset + 1], c = xyz[offset + 2];
    let x = -(left[0] * a + left[1] * b + left[2] * c + left[3]);
    let y = -(up[0] * a + up[1] * b + up[2] * c + up[3]);
    const z = forward[0] * a + forward[1] * b + forward[2] * c + forward[3];
    const range = Math.sqrt(x * x + y * y + z * z);
    if (!(z > minCosine * range)) continue;
    const radius = Math.sqrt(x * x + y * y) || 1e-12;
    const idealScale = lens.model === "fisheye" ? Math.atan2(radius, z) / radius : 1 / (z + xi * range);
    x *= idealScale;
    y *= idealScale;
    const s = x * x + y * y;
    const scale = evaluatePolynomial(radial, s) / evaluatePolynomial(divisor, s) + 2 * (p2 * x + p1 * y);
    const u = fx * (x * scale + s * (p2 + s1 + s2 * s)) + cx;
    const v = fy * (y * scale + s * (p1 + s3 + s4 * s)) + cy;
    if (u < -0.5 || v < -0.5 || u >= lens.width - 0.5 || v >= lens.height - 0.5) continue;
    projections[offset] = u;
    projections[offset + 1] = v;
    projections[offset + 2] = range;
  }
  return projections;
}

/** Unpack the 8-byte records that `frames.py` describes. */
function decodePoints(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  const records = new DataView(bytes.buffer);
  const count = bytes.length / 8;
  const points = { xyz: new Float32Array(3 * count), isEdge: new Uint8Array(count), intensity: new Uint8Array(count) };
  for (let index = 0; index < count; index++) {
    const flags = bytes[8 * index + 6];
    for (let axis = 0; axis < 3; axis++) {
      points.xyz[3 * index + axis] = records.getInt16(8 * index + 2 * axis, true) * 2 ** ((flags & 15) - 15);
    }
    points.isEdge[index] = flags >> 4;
    points.intensity[index] = bytes[8 * index + 7];
  }
  return points;
}
