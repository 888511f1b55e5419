//! Keeps the ledger of what has really been saved, and reports from it.
//!
//! The ledger has a rate for each account, and a span for each rate that has ended. A rate is written in the transaction
//! that stores its cause, and only if it differs. So a report that arrives twice, or at two replicas, counts once.

mod harms;
mod report;
mod storage;
#[cfg(test)]
mod tests;
mod workloads;

pub(super) use harms::{note_kills, note_rollbacks};
pub use report::SavingsCensus;
pub(super) use storage::note_freed_volumes;
pub(super) use workloads::note_workloads;

use crate::db::{self, PgConnection, savings::ledger};

/// Leaves a gap for the time in which a cluster's rates had stopped counting. It must come before the contact is noted.
pub(super) async fn note_return(tx: &mut PgConnection, cluster_id: i32) -> sqlx::Result<()> {
    if ledger::has_lapsed(&mut *tx, cluster_id).await? {
        settle_all(tx, cluster_id).await?;
    }
    Ok(())
}

/// Keeps what a cluster has saved so far. Its rates go with it.
pub(super) async fn note_removal(tx: &mut PgConnection, cluster: &str) -> sqlx::Result<()> {
    let Some(cluster_id) = db::clusters::find_id(&mut *tx, cluster).await? else { return Ok(()) };
    settle_all(tx, cluster_id).await
}

async fn settle_all(tx: &mut PgConnection, cluster_id: i32) -> sqlx::Result<()> {
    let now = ledger::lock(&mut *tx, cluster_id).await?;
    ledger::settle(tx, cluster_id, None, now).await
}
