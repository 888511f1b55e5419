//! `cargo xtask bench`: runs the benchmarks and prints their table. docs/reference/performance.md has the method and the figures.

mod churn;
mod client;
mod console;
mod deleting;
mod delivery;
mod figure;
mod fleet;
mod footprint;
mod gauge;
mod history;
mod hub;
mod load;
mod mirror;
mod nodes;
mod objects;
mod raise;
mod rest;
mod restore;
mod scan;
mod simulated;
mod size;
mod storage;
mod usage;
mod wait;

use std::{collections::BTreeMap, fs, path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use clap::{Args, builder::PossibleValuesParser};
use figure::Figure;
use fleet::Fleet;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use size::Size;
use wait::progress;

struct Benchmark {
    name: &'static str,
    measure: Measure,
    /// It is also run at a tenth of its size, to show how its figures grow.
    shows_growth: bool,
}

#[derive(Clone, Copy)]
enum Measure {
    /// It starts what it needs.
    Alone(fn(&Size) -> Result<Vec<Figure>>),
    /// It shares a fleet, which is under its steady load, with its neighbours in `BENCHMARKS` that have the same shape.
    InFleet(Shape, fn(&Size, &mut Fleet) -> Result<Vec<Figure>>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    ManyClusters,
    LargeClusters,
}

impl Shape {
    fn start(self, size: &Size) -> Result<Fleet> {
        match self {
            // Backfilling takes most of a trial's time, so its clusters have few containers.
            Self::ManyClusters if size.is_trial() => Fleet::warm(size, 1, 6, 5),
            Self::LargeClusters if size.is_trial() => Fleet::warm(size, 1, 2, 8),
            Self::ManyClusters => Fleet::warm(size, 1, size.count(10_000), 100),
            Self::LargeClusters => Fleet::warm(size, 1, 100, size.count(20_000)),
        }
    }
}

impl Benchmark {
    const fn alone(name: &'static str, measure: fn(&Size) -> Result<Vec<Figure>>) -> Self {
        Self { name, measure: Measure::Alone(measure), shows_growth: true }
    }

    const fn in_fleet(name: &'static str, shape: Shape, measure: fn(&Size, &mut Fleet) -> Result<Vec<Figure>>) -> Self {
        Self { name, measure: Measure::InFleet(shape, measure), shows_growth: true }
    }

    const fn at_one_size(self) -> Self {
        Self { shows_growth: false, ..self }
    }

    fn shape(&self) -> Option<Shape> {
        match self.measure {
            Measure::Alone(_) => None,
            Measure::InFleet(shape, _) => Some(shape),
        }
    }
}

/// A fleet is in a steady state only after its first five minutes, so other measurements use that time.
const BENCHMARKS: [Benchmark; 22] = [
    Benchmark::alone("backlog", deleting::config_maps),
    Benchmark::alone("jobs", deleting::jobs),
    Benchmark::alone("lateness", deleting::lateness),
    Benchmark::alone("restore", restore::namespace),
    Benchmark::alone("objects", footprint::objects),
    Benchmark::alone("pods", footprint::pods),
    Benchmark::alone("scan", scan::large_cluster),
    Benchmark::alone("mirror", mirror::latency).at_one_size(),
    Benchmark::in_fleet("delivery", Shape::ManyClusters, delivery::policy_and_halt),
    Benchmark::in_fleet("console", Shape::ManyClusters, console::pages),
    Benchmark::in_fleet("raise", Shape::ManyClusters, raise::latency),
    Benchmark::in_fleet("fleet", Shape::ManyClusters, hub::many_clusters),
    Benchmark::in_fleet("restart", Shape::ManyClusters, delivery::restart),
    Benchmark::in_fleet("churn", Shape::ManyClusters, churn::soak).at_one_size(),
    Benchmark::in_fleet("upgrade", Shape::ManyClusters, delivery::upgrade),
    Benchmark::in_fleet("large-console", Shape::LargeClusters, console::pages),
    Benchmark::in_fleet("large", Shape::LargeClusters, hub::large_clusters),
    Benchmark::alone("replicas", hub::replicas).at_one_size(),
    Benchmark::alone("backfill", storage::backfill),
    Benchmark::alone("disk", storage::with_replicas),
    Benchmark::alone("history", history::pages),
    Benchmark::alone("nodes", nodes::many_pods),
];

#[derive(Args)]
pub struct Flags {
    /// The default is all
    #[arg(value_parser = PossibleValuesParser::new(BENCHMARKS.map(|benchmark| benchmark.name)))]
    benchmarks: Vec<String>,
    /// Multiplies every size, and every length of time. Below 1, the tenth is not run
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// For tuning: the whole size, but a quarter of the rounds and of each length of time, and no run at a tenth
    #[arg(long)]
    quick: bool,
    /// Leave out the run at a tenth
    #[arg(long)]
    no_tenth: bool,
    /// Make only the run at a tenth
    #[arg(long, conflicts_with = "no_tenth")]
    only_tenth: bool,
    /// For profiling: after a fleet's benchmarks, keep it under its load until Ctrl-C
    #[arg(long)]
    stay: bool,
    /// A setting for a fleet's PostgreSQL, such as shared_buffers=2GB [default: PostgreSQL's own]
    #[arg(long, value_name = "NAME=VALUE")]
    postgres: Vec<String>,
    /// Usage to backfill, as CSV in the form that `shipshape backtest` reads [default: generated usage]
    #[arg(long, value_name = "FILE")]
    trace: Vec<PathBuf>,
    /// Neither install nor build: measure the programs beside this one
    #[arg(long)]
    pub no_set_up: bool,
}

impl Flags {
    fn selects(&self, benchmark: &Benchmark) -> bool {
        self.benchmarks.is_empty() || self.benchmarks.iter().any(|name| name == benchmark.name)
    }

    fn size(&self, is_tenth: bool) -> Size {
        let max_time_scale = if self.quick { 0.25 } else { 1.0 };
        Size {
            work_scale: if is_tenth { self.scale / 10.0 } else { self.scale },
            time_scale: self.scale.min(max_time_scale),
            is_tenth,
            traces: self.trace.clone(),
            postgres_settings: self.postgres.clone(),
        }
    }

    fn runs_a_tenth_first(&self) -> bool {
        !self.no_tenth && !self.only_tenth && !self.quick && self.scale >= 1.0
    }
}

/// Runs benchmarks. One that fails does not stop the others, which may have taken long to set up.
struct Runner<'a> {
    flags: &'a Flags,
    at_a_tenth: BTreeMap<&'static str, Vec<Figure>>,
    failures: Vec<String>,
}

impl Runner<'_> {
    /// `group` is one benchmark, or several that share a fleet.
    fn run_group(&mut self, group: &[&Benchmark]) {
        if self.flags.runs_a_tenth_first() {
            let growing: Vec<_> = group.iter().copied().filter(|benchmark| benchmark.shows_growth).collect();
            self.run_at(&growing, &self.flags.size(true), Self::keep_tenth);
        }
        let fleet = self.run_at(group, &self.flags.size(self.flags.only_tenth), Self::print);
        if self.flags.stay && fleet.is_some() {
            progress("the fleet stays until Ctrl-C");
            while wait::pause(Duration::from_secs(60)).is_ok() {}
        }
    }

    /// Returns the fleet, if the group has one.
    fn run_at(
        &mut self,
        group: &[&Benchmark],
        size: &Size,
        report: fn(&mut Self, &Benchmark, Vec<Figure>),
    ) -> Option<Fleet> {
        let mut fleet = None;
        for benchmark in group.iter().take_while(|_| !shipshape_lab::is_interrupted()) {
            let title = format!("{}{}", benchmark.name, if size.is_tenth { ", at a tenth" } else { "" });
            progress(format!("--- {title}"));
            let result = match benchmark.measure {
                Measure::Alone(measure) => measure(size),
                Measure::InFleet(shape, measure) => match fleet.take().map_or_else(|| shape.start(size), Ok) {
                    Ok(started) => measure(size, fleet.insert(started)),
                    Err(error) => {
                        self.fail(&format!("the fleet for {title}"), &error);
                        return None;
                    }
                },
            };
            match result {
                Ok(figures) => report(self, benchmark, figures),
                Err(error) => self.fail(&title, &error),
            }
        }
        fleet
    }

    fn keep_tenth(&mut self, benchmark: &Benchmark, figures: Vec<Figure>) {
        for figure in &figures {
            progress(figure.row(None));
        }
        self.at_a_tenth.insert(benchmark.name, figures);
    }

    fn print(&mut self, benchmark: &Benchmark, figures: Vec<Figure>) {
        let at_a_tenth = self.at_a_tenth.remove(benchmark.name).unwrap_or_default();
        for (index, figure) in figures.iter().enumerate() {
            println!("{}", figure.row(at_a_tenth.get(index)));
        }
    }

    fn fail(&mut self, what: &str, error: &anyhow::Error) {
        let failure = format!("{what} has failed: {error:#}");
        progress(&failure);
        self.failures.push(failure);
    }
}

pub fn run(flags: &Flags) -> Result<()> {
    ensure!(flags.scale > 0.0 && flags.scale <= 100.0, "--scale must be above 0, and at most 100");
    if flags.scale > size::MAX_TRIAL_SCALE {
        shipshape_lab::reuse::forbid();
    } else {
        wait::be_as_patient_as_a_trial();
    }
    crate::signals::watch()?;
    shipshape_transport::crypto();
    // Each simulated agent holds a socket, and there are thousands.
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)?;

    let settings: String = flags.postgres.iter().map(|setting| format!(", with {setting}")).collect();
    let scale = flags.size(flags.only_tenth).work_scale;
    println!("On {}, at scale {scale}{settings}:\n\n{}", describe_machine()?, figure::HEADER);
    let selected: Vec<&Benchmark> = BENCHMARKS.iter().filter(|benchmark| flags.selects(benchmark)).collect();
    let mut runner = Runner { flags, at_a_tenth: BTreeMap::new(), failures: vec![] };
    for group in selected.chunk_by(|one, next| one.shape().is_some() && one.shape() == next.shape()) {
        runner.run_group(group);
    }
    ensure!(runner.failures.is_empty(), "{}", runner.failures.join("\n"));
    ensure!(!shipshape_lab::is_interrupted(), "interrupted");
    Ok(())
}

fn describe_machine() -> Result<String> {
    let cores = std::thread::available_parallelism()?;
    let processor = proc_field("/proc/cpuinfo", "model name").unwrap_or_default();
    let memory = proc_field("/proc/meminfo", "MemTotal").unwrap_or_default();
    Ok(format!("{cores} cores of {processor}, and {memory} of memory"))
}

fn proc_field(file: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.trim_start_matches([' ', '\t', ':']).to_owned())
}
