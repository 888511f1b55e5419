//! Turns samples of a container's usage into the requests that it should have.
//!
//! A [`Pool`] gathers five minutes of every pod's samples, and sums them up as a [`Slot`]. A [`Block`] stores one day of
//! slots. A [`Recommender`] folds slots and OOM kills into [`Advice`].
//! An agent keeps a slot's samples in a [`Held`] until the slot ends, unless they exceed the [`RaiseLevels`].
//! A [`Start`] gives the CPU that one start of a container needed, and [`Startups`] remembers those figures.

mod advice;
mod block;
mod columns;
mod control;
mod counter;
mod cycle;
mod discovery;
mod format;
mod held;
mod kills;
mod pid;
mod pool;
mod recommender;
mod sample;
mod slot;
mod spread;
mod start;
mod startups;
mod window;

pub use advice::{Advice, Bound, Profile, Targets, UnknownProfile, Working, Workings};
pub use block::{Block, Detail, Details, Merged, condense};
pub use counter::CpuCounter;
pub use discovery::{Product, PrometheusService, find_prometheus};
pub use format::FormatError;
pub use held::{Held, Release};
pub use kills::Kill;
pub use pool::Pool;
pub use recommender::{RaiseLevels, Recommender};
pub use sample::{PodId, PodSample, Sample};
pub use slot::{Replicas, Slot};
pub(crate) use spread::{Point, percentile};
pub use start::{CpuReading, Start};
pub use startups::{Startup, Startups};

/// History is kept as one [`Slot`] for each stretch of this many seconds.
pub const SLOT_SECONDS: i64 = 300;
pub const DAY_SECONDS: i64 = 86_400;

const MEBIBYTE: u64 = 1 << 20;
