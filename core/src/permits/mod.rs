//! Permits, which keep a fleet within its budgets: no window of W seconds holds more than rate x W + burst calls.
//!
//! A permit allows one call within a short time slot. The hub books slots with [`grant()`], and an agent keeps them in
//! a [`Wallet`] until it spends them.

mod delay;
mod grant;
mod limit;
mod wallet;

use std::time::Duration;

pub use grant::{Ask, Bucket, Grant, Line, grant};
pub use limit::{Lane, Limit, Overcommitted, SetAside, Terms};
pub use wallet::{Permit, Wallet};

/// A grant begins no further ahead than this, or than its lead. A cluster that must wait longer waits in line.
const HORIZON: Duration = Duration::from_millis(500);
const MAX_LEAD: Duration = Duration::from_secs(2);
const MAX_SLOT_WIDTH: Duration = Duration::from_secs(4);
/// How long a permit can outlive its grant: the three durations above and one turn, rounded up.
pub const OUTSTANDING: Duration = Duration::from_secs(7);
