// The axes of a chart. An axis has `marks`, each [place, label], and `place`, which maps a value onto them.

const WANTED_MARKS = 5;
// Values that differ by less than this part of their size differ by rounding, as in the mean of equal values.
const FLAT = 1e-12;

const ascending = (values) => Float64Array.from(values).sort();
const from = (first, last) => Array.from({ length: last - first + 1 }, (_, index) => first + index);

/** Returns the least of 1, 2 and 5 times a power of ten that is `rough` or more, as [factor, power]. */
function roundGap(rough) {
  const power = Math.floor(Math.log10(rough));
  const factor = [1, 2, 5].find((tried) => Number(`${tried}e${power}`) >= rough * 0.999);
  return factor ? [factor, power] : [1, power + 1];
}

/** Writes `units` times 10 to the `power` with all its digits, so that no two marks get one label. */
function label(units, power, scientific) {
  if (!units) return "0";
  if (!scientific) return Number(`${units}e${power}`).toLocaleString("en-US", { maximumFractionDigits: 20 });
  const digits = String(Math.abs(units));
  const mantissa = `${digits[0]}.${digits.slice(1)}`.replace(/\.?0*$/, "");
  return `${units < 0 ? "-" : ""}${mantissa}e${power + digits.length - 1}`;
}

const isScientific = (size) => size < 1e-3 || size >= 1e6;

/** Also has `digits`, the significant ones that tell two neighbouring pixels apart. */
function linearAxis(low, high, { fromZero, isShare }) {
  if (fromZero) low = Math.min(0, low);
  const size = Math.max(-low, high);
  if (high - low <= FLAT * size) {
    const room = size / 10 || 1;
    low = low && Math.max(low - room, -Number.MAX_VALUE);
    high = Math.min(high + room, isShare ? 1 : Number.MAX_VALUE);
  }
  const [factor, power] = roundGap(Math.max(high / WANTED_MARKS - low / WANTED_MARKS, 1e-320));
  const place = (value) => value / Number(`${factor}e${power}`);
  const first = Math.floor(place(low) + 1e-3);
  const words = (units) =>
    isShare ? `${label(units, power + 2)}%` : label(units, power, isScientific(size || 1));
  return {
    marks: from(first, Math.max(first + 1, Math.ceil(place(high) - 1e-3))).map((at) => [
      at,
      words(at * factor),
    ]),
    place,
    digits: Math.max(4, Math.floor(Math.log10(size || 1)) - power + 2),
  };
}

/** Each place is a power of ten. With both signs or a zero, the axis is linear up to ±10^power. */
function logarithmicAxis(low, high, sizes) {
  const hasZero = low <= 0 && high >= 0;
  const power = Math.max(
    -320,
    Math.floor(Math.log10(sizes[hasZero ? Math.floor(sizes.length / 10) : 0]) + 1e-9),
  );
  const place = (value) => {
    const decades = Math.log10(Math.abs(value)) - power;
    return Math.sign(value) * (decades < 0 ? 10 ** decades : 1 + decades);
  };
  const [first, last] = [Math.floor(place(low) + 1e-6), Math.ceil(place(high) - 1e-6)];
  const stride = Math.ceil((last - first) / (WANTED_MARKS + 1));
  const origin = hasZero ? 0 : first;
  const places = from(Math.floor((first - origin) / stride), Math.ceil((last - origin) / stride));
  const marks = places.map((index) => {
    const at = origin + index * stride;
    const exponent = power + Math.abs(at) - 1;
    return [at, label(Math.sign(at), exponent, isScientific(10 ** exponent))];
  });
  return { marks, place, digits: 4, isLogarithmic: true };
}

/** Returns a logarithmic axis if most values would lie flat on a linear one, within its lowest tenth. */
export function verticalAxis(values, options) {
  const sorted = ascending(values);
  const sizes = ascending(values.filter(Boolean).map(Math.abs));
  const [low, high, largest] = [sorted[0], sorted.at(-1), sizes.at(-1)];
  const isSquashed = sizes[(sizes.length - 1) >> 1] < largest / 10 && sizes[0] < largest / 20;
  if (isSquashed && !options.fromZero && !options.isShare) return logarithmicAxis(low, high, sizes);
  return linearAxis(low, high, options);
}

/** Returns round steps up to `last`, as [step, label]. */
export function stepMarks(last, wanted) {
  const [factor, power] = roundGap(Math.max(last / wanted, 1));
  const gap = factor * 10 ** power;
  const notation = last < 1e4 ? "standard" : "compact";
  const words = (step) => step.toLocaleString("en-US", { notation, maximumSignificantDigits: 5 });
  return from(0, Math.floor(last / gap)).map((index) => [index * gap, index ? words(index * gap) : "step 0"]);
}
