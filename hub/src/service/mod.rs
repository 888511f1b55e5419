//! The hub's logic. It decides and authorises, and leaves every query to [`crate::db`].

mod advice;
mod archives;
mod audit;
mod budgets;
mod ca;
mod census;
mod clusters;
mod compaction;
mod declared_labels;
mod deliveries;
mod enrolment;
mod findings;
#[cfg(test)]
pub mod fixtures;
mod fleet_tokens;
mod guardrails;
mod halts;
mod harms;
mod health;
mod inventory;
mod journals;
mod listings;
mod notices;
pub mod operations;
mod overview;
mod ownership;
mod page;
mod placement;
mod policies;
mod progress;
mod recommendations;
mod records;
mod requests;
mod retention;
mod rollouts;
mod savings;
mod series;
mod sessions;
mod sign_ins;
mod sizing_troubles;
mod statuses;
mod sums;
mod sync;
#[cfg(test)]
pub mod testing;
mod tokens;
mod troubles;
mod usage;
mod variants;
mod webhooks;

use std::sync::Arc;

pub use audit::Subject;
pub use budgets::{ClusterAsk, Granted};
pub use ca::{CaPhase, CaProgress, CaReplica, CaStage, LaggardKind};
pub use census::{Census, Database};
pub use clusters::ClusterState;
pub use compaction::Backlog;
pub use deliveries::{Assigned, Desired, Reader};
#[cfg(test)]
pub use enrolment::tests::peer;
pub use enrolment::{ClaimedKey, Cluster, NewestAdvice};
pub use halts::Confirmation;
pub use listings::PolicyDetail;
pub use notices::Outgoing;
pub use page::{Between, Moment, Page};
pub use progress::OF_DELETED_POLICY;
pub use recommendations::Prices;
pub use retention::Retention;
pub use savings::SavingsCensus;
pub use sessions::{ClusterOrders, FleetListener, NewSession, SessionId, Share};
pub use sign_ins::{LOGIN_LASTS, SignIn, Terminal};
use sqlx::postgres::PgConnectOptions;
pub use statuses::ClusterReport;
pub use sync::SyncTroubles;
pub use tokens::{AdminToken, NewToken};

use crate::{
    db::{self, Pool},
    error::Error,
    identity::SignOn,
};

#[derive(Clone)]
pub struct Service {
    pool: Pool,
    archive_room: archives::Room,
    audit_tally: audit::Tally,
    sign_on: Arc<SignOn>,
    console_id: Arc<str>,
}

impl Service {
    pub async fn open(options: PgConnectOptions, sign_on: SignOn) -> Result<Self, Error> {
        let pool = db::open(options).await?;
        let console_id = db::sign_ins::console_id(&pool).await?.into();
        Ok(Self {
            pool,
            sign_on: Arc::new(sign_on),
            console_id,
            archive_room: archives::Room::default(),
            audit_tally: audit::Tally::default(),
        })
    }

    /// Returns whether the database was last used with another CA.
    pub async fn replace_ca(&self, fingerprint: &[u8]) -> sqlx::Result<bool> {
        db::replace_ca(&self.pool, fingerprint).await
    }
}
