//! One row of the table: a measurement, its baseline, and whether it meets its target.

pub const HEADER: &str = "| Work | Measured | Baseline | Target | At a tenth | Growth |\n|---|---|---|---|---|---|";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    /// This is the one unit in which more is better.
    PerSecond,
    Count,
    Percent,
    Cores,
    Seconds,
    Milliseconds,
    Microseconds,
    Megabytes,
    Kilobytes,
}

impl Unit {
    fn symbol(self) -> &'static str {
        match self {
            Self::PerSecond => "a second",
            Self::Count => "",
            Self::Percent => "%",
            Self::Cores => "cores",
            Self::Seconds => "s",
            Self::Milliseconds => "ms",
            Self::Microseconds => "µs",
            Self::Megabytes => "MB",
            Self::Kilobytes => "KB",
        }
    }
}

pub struct Figure {
    work: String,
    value: f64,
    unit: Unit,
    baseline: Option<Baseline>,
    target: Option<Target>,
}

struct Baseline {
    name: String,
    value: f64,
    /// The figure divided by the baseline, in each round.
    ratios: Vec<f64>,
}

impl Baseline {
    fn text(&self) -> String {
        let Self { name, value, ratios } = self;
        let [least, middle, most] = [0.0, 0.5, 1.0].map(|share| percentile(ratios, share));
        let range = if ratios.len() > 1 { format!(", from {least:.2} to {most:.2}") } else { String::new() };
        format!("{name}: {} ({middle:.2}×{range})", number(*value))
    }
}

struct Target {
    text: String,
    is_met: bool,
}

impl Figure {
    pub fn new(work: impl Into<String>, value: f64, unit: Unit) -> Self {
        Self { work: work.into(), value, unit, baseline: None, target: None }
    }

    /// The median of several rounds, in each of which the baseline was measured too. The ratio is the median of the
    /// rounds' own ratios.
    pub fn paired(work: impl Into<String>, values: &[f64], unit: Unit, name: &str, baselines: &[f64]) -> Self {
        let ratios = values.iter().zip(baselines).map(|(value, baseline)| value / baseline).collect();
        let baseline = Baseline { name: name.into(), value: median(baselines), ratios };
        Self { baseline: Some(baseline), ..Self::new(work, median(values), unit) }
    }

    pub fn at_most(self, limit: f64) -> Self {
        let target = Target { text: format!("≤ {}", number(limit)), is_met: self.value <= limit };
        Self { target: Some(target), ..self }
    }

    /// Shows a baseline, and sets no target.
    pub fn beside(self, name: &str, baseline: f64) -> Self {
        let ratios = vec![self.value / baseline];
        Self { baseline: Some(Baseline { name: name.into(), value: baseline, ratios }), ..self }
    }

    /// Shows a baseline, and sets a target of `factor` times that.
    pub fn against(self, name: &str, baseline: f64, factor: f64) -> Self {
        self.beside(name, baseline).with_factor(factor)
    }

    /// Sets a target of `factor` times the baseline: at least for a rate, and at most for anything else.
    pub fn with_factor(self, factor: f64) -> Self {
        let ratio = self.baseline.as_ref().map_or(f64::NAN, |baseline| median(&baseline.ratios));
        let target = match self.unit {
            Unit::PerSecond => Target { text: format!("≥ {factor}×"), is_met: ratio >= factor },
            _ => Target { text: format!("≤ {factor}×"), is_met: ratio <= factor },
        };
        Self { target: Some(target), ..self }
    }

    /// Adds a condition to the target, such as that the work was done.
    pub fn provided(mut self, condition: &str, holds: bool) -> Self {
        if let Some(target) = &mut self.target {
            target.text += &format!(", and {condition}");
            target.is_met &= holds;
        }
        self
    }

    /// `at_a_tenth` is the same figure from a run with a tenth of the work.
    pub fn row(&self, at_a_tenth: Option<&Self>) -> String {
        let measured = format!("{} {}", number(self.value), self.unit.symbol());
        let baseline = self.baseline.as_ref().map(Baseline::text).unwrap_or_default();
        let target = match &self.target {
            Some(Target { text, is_met: true }) => format!("{text}: met"),
            Some(Target { text, is_met: false }) => format!("{text}: **missed**"),
            None => String::new(),
        };
        let tenth = at_a_tenth.map(|tenth| number(tenth.value)).unwrap_or_default();
        let growth = match at_a_tenth.map(|tenth| self.growth_from(tenth)) {
            Some(growth) if growth.is_normal() => format!("{growth:.1}×"),
            _ => String::new(),
        };
        format!("| {} | {measured} | {baseline} | {target} | {tenth} | {growth} |", self.work)
    }

    /// Returns the factor by which time or memory grows with ten times the work.
    fn growth_from(&self, tenth: &Self) -> f64 {
        match self.unit {
            Unit::PerSecond => 10.0 * tenth.value / self.value,
            _ => self.value / tenth.value,
        }
    }
}

/// Formats a whole number in full, and any other with about three significant digits.
fn number(value: f64) -> String {
    if value.fract() == 0.0 {
        return format!("{value}");
    }
    let decimals = match value.abs() {
        100.0.. => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}

/// Uses the nearest rank. With no values, the result is NaN.
pub fn percentile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (sorted.len() as f64 * share).ceil() as usize;
    sorted.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

pub fn median(values: &[f64]) -> f64 {
    percentile(values, 0.5)
}
