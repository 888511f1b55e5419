//! All of the hub's SQL, and the types of its rows. It is written for PostgreSQL 15 and later.

pub mod advice;
pub mod archives;
pub mod audit;
pub mod budgets;
pub mod ca;
pub mod census;
pub mod clusters;
mod columns;
pub mod compaction;
pub mod deliveries;
pub mod enrolment;
mod fault;
pub mod findings;
pub mod fleet_tokens;
pub mod guardrails;
pub mod halts;
pub mod harms;
pub mod health;
pub mod inventory;
pub mod journals;
pub mod listings;
pub mod notices;
pub mod overview;
pub mod owners;
pub mod page;
pub mod placement;
pub mod policies;
mod pool;
pub mod rank_indexes;
pub mod recommendations;
pub mod records;
pub mod requests;
pub mod retention;
pub mod rollouts;
pub mod savings;
pub mod series;
pub mod sessions;
pub mod sign_ins;
pub mod sizing_troubles;
pub mod statuses;
pub mod sums;
pub mod sync_troubles;
pub mod tallies;
pub mod tokens;
pub mod troubles;
pub mod usage;
pub mod variants;
pub mod webhooks;

use std::time::Duration;

pub use fault::DatabaseFault;
pub use pool::*;
use shipshape_crds::selector::{ClusterSelector, Labels};
use sqlx::{Connection, postgres::PgConnectOptions};

use crate::error::Error;

const CONNECT_WITHIN: Duration = Duration::from_secs(30);
/// The longest names in Kubernetes have 253 bytes, and a kind or a namespace may stand before one.
const MAX_NAME_BYTES: usize = 320;
const MAX_LABELS: usize = 100;

/// Checks and migrates the database, and returns a pool for it. Those first steps do not use the pool, which would hide
/// the cause of a failed connection behind its time-out.
pub async fn open(options: PgConnectOptions) -> Result<Pool, Error> {
    // PgBouncer refuses `extra_float_digits`, and PostgreSQL's default loses no precision.
    let options = options.application_name("shipshape-hub").extra_float_digits(None);
    if !within(CONNECT_WITHIN, keeps_sessions(&options)).await? {
        return Err(Error::TransactionPooler);
    }
    migrate(&options).await?;
    Ok(Pool::new(options))
}

/// Returns whether the database was last used with another CA.
pub async fn replace_ca(pool: &Pool, fingerprint: &[u8]) -> sqlx::Result<bool> {
    sqlx::query_scalar!(
        r#"UPDATE fleet SET ca = $1 FROM fleet before RETURNING coalesce(before.ca <> $1, false) AS "had_other!""#,
        fingerprint
    )
    .fetch_one(pool)
    .await
}

/// Replicas that start together take turns, under the migrator's lock. A migration may take as long as it needs.
async fn migrate(options: &PgConnectOptions) -> Result<(), Error> {
    let mut connection = within(CONNECT_WITHIN, sqlx::PgConnection::connect_with(options)).await?;
    let read_pid = sqlx::query_scalar!(r#"SELECT pg_backend_pid() AS "pid!""#).fetch_one(&mut connection);
    let pid = within(CONNECT_WITHIN, read_pid).await?;
    let migrator = sqlx::migrate!("../migrations");
    let watchdog = Watchdog::new(options.clone());
    tokio::select! {
        result = migrator.run(&mut connection) => result?,
        lost = watchdog.backend_lost(pid) => return Err(lost.into()),
    }
    Ok(connection.close().await?)
}

/// Takes the result of parsing a stored value. The value was checked before it was stored, so a failure is the database's.
pub fn stored<T>(read: Result<T, impl std::error::Error + Send + Sync + 'static>) -> sqlx::Result<T> {
    read.map_err(|error| sqlx::Error::Decode(error.into()))
}

/// Parses a stored cluster selector.
pub fn selector(text: &str) -> sqlx::Result<ClusterSelector> {
    stored(text.parse())
}

/// Makes text from an agent safe to store: PostgreSQL refuses NUL, and an index refuses long keys.
pub fn storable(text: &str, max_bytes: usize) -> String {
    text[..text.floor_char_boundary(max_bytes)].replace('\0', "\u{fffd}")
}

/// Makes a name from an agent safe to store.
pub fn name(text: &str) -> String {
    storable(text, MAX_NAME_BYTES)
}

/// Makes labels from an agent safe to store. An object with no labels has null.
pub fn labels(given: &Labels) -> Option<serde_json::Value> {
    if given.is_empty() {
        return None;
    }
    Some(given.iter().take(MAX_LABELS).map(|(key, value)| (name(key), name(value))).collect())
}

#[cfg(test)]
mod tests {
    /// A hub refuses a database that had another text of a migration, even by a comment. Add each to this list at its release.
    #[test]
    fn released_migrations_are_unchanged() {
        let released = [
            "30282c880c1a0bd1",
            "10f46089e404ec2e",
            "31030bacaaf1a3a8",
            "ac91ff57f6452afe",
            "2ad65dc0217d303d",
            "0a3ab74afcbdaed7",
            "af9bb56e750a1874",
            "c124b2fbdac87aad",
        ];
        let migrator = sqlx::migrate!("../migrations");
        let checksums: Vec<String> = migrator.iter().map(|migration| hex::encode(&migration.checksum[..8])).collect();
        assert_eq!(checksums[..released.len()], released, "put the change in a new migration");
    }
}
