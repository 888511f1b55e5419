//! The hub's connections to PostgreSQL. Every query has a deadline, and connections that have gone silent or cannot
//! write are replaced.

mod connection;
mod pooler;
mod watchdog;

use std::{sync::Arc, time::Duration};

pub use connection::{PgConnection, PgTransaction};
use parking_lot::Mutex;
pub use pooler::keeps_sessions;
use sqlx::{
    Connection, Executor, PgPool, Postgres,
    pool::PoolConnection,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};
pub use watchdog::Watchdog;

const CONNECTIONS: u32 = 16;
const ACQUIRE_WITHIN: Duration = Duration::from_secs(10);
/// The queue for a share may hold a whole fleet. An agent waits twice as long for its answer.
const SHARE_WITHIN: Duration = Duration::from_secs(30);
const PING_WITHIN: Duration = Duration::from_secs(3);
/// A connection that was in use this recently is spared the round trip that shows it to be alive.
const RECENTLY_USED: Duration = Duration::from_millis(200);
/// While the database is read-only every write fails, and each failure must not cost a new connection.
const RENEW_AT_MOST_EVERY: Duration = Duration::from_secs(1);

/// No client's call waits longer than this.
const QUERY_DEADLINE: Duration = Duration::from_secs(60);
/// Compaction and retention may work through days of backlog in one statement.
const UPKEEP_DEADLINE: Duration = Duration::from_secs(3600);

/// A replica that freezes or is cut off must not keep the others from its locks, nor leave its statements running.
/// Compiling a plan takes longer than the hub's queries take to run.
const SESSION_SETTINGS: &str = "SET idle_in_transaction_session_timeout = '10s'; SET statement_timeout = '60s'; SET jit = off; SET work_mem = '16MB'";

/// Work of which thousands may wait at once. Each kind may use only some of the connections, and waits in a queue of its
/// own. A halt is of none of these kinds, and so never waits behind them.
#[derive(Clone, Copy)]
pub enum Share {
    /// Records, usage, inventories and advice.
    Uploads,
    /// Permits and enrolments.
    Control,
    /// The transaction that holds the fleet's lock, and the one that waits for it.
    FleetChanges,
}

impl Share {
    const ALL: [Self; 3] = [Self::Uploads, Self::Control, Self::FleetChanges];

    /// These add up to two fewer than [`CONNECTIONS`].
    pub const fn connections(self) -> usize {
        match self {
            Self::Uploads => 8,
            Self::Control => 4,
            Self::FleetChanges => 2,
        }
    }
}

#[derive(Clone)]
pub struct Pool {
    shared: Arc<Shared>,
    /// The permits of the share to which this handle is limited.
    share: Option<Arc<Semaphore>>,
}

/// The fields are left out, because the connection options have the password.
impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pool").finish_non_exhaustive()
    }
}

struct Shared {
    options: Arc<PgConnectOptions>,
    current: Mutex<Generation>,
    /// Counts the connections in use, whichever generation they are from.
    in_use: Arc<Semaphore>,
    /// In the order of [`Share::ALL`].
    shares: [Arc<Semaphore>; Share::ALL.len()],
    watchdog: Watchdog,
}

/// A failover spoils all connections at once, and sqlx waits without end for one that was given back to it. So a whole
/// pool is replaced, and not one connection after another.
#[derive(Clone)]
struct Generation {
    pool: PgPool,
    created: Instant,
}

/// The right to use one connection.
#[derive(Debug)]
struct Checkout {
    pool: Pool,
    /// When the connection's generation was created.
    generation: Instant,
    _permit: OwnedSemaphorePermit,
    _share_permit: Option<OwnedSemaphorePermit>,
}

/// The error of a database that has not answered in time.
pub fn timed_out(message: impl Into<String>) -> sqlx::Error {
    std::io::Error::new(std::io::ErrorKind::TimedOut, message.into()).into()
}

/// Fails `work` if it takes longer than `deadline`.
pub async fn within<T>(deadline: Duration, work: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
    timeout(deadline, work).await.unwrap_or_else(|_| Err(timed_out(format!("no answer in {deadline:?}"))))
}

async fn take_permit(permits: &Arc<Semaphore>, deadline: Duration) -> sqlx::Result<OwnedSemaphorePermit> {
    let permit = timeout(deadline, permits.clone().acquire_owned()).await.map_err(|_| sqlx::Error::PoolTimedOut)?;
    permit.map_err(|_| sqlx::Error::PoolClosed)
}

impl Generation {
    fn new(options: &PgConnectOptions) -> Self {
        let pool = PgPoolOptions::new()
            .max_connections(CONNECTIONS)
            .acquire_timeout(ACQUIRE_WITHIN)
            .test_before_acquire(false)
            .before_acquire(|connection, metadata| {
                Box::pin(async move {
                    if metadata.idle_for > RECENTLY_USED {
                        within(PING_WITHIN, connection.ping()).await?;
                    }
                    Ok(true)
                })
            })
            .after_connect(|connection, _| {
                Box::pin(async move { connection.execute(SESSION_SETTINGS).await.map(drop) })
            })
            .connect_lazy_with(options.clone());
        Self { pool, created: Instant::now() }
    }
}

impl Pool {
    pub fn new(options: PgConnectOptions) -> Self {
        let shared = Shared {
            current: Mutex::new(Generation::new(&options)),
            in_use: Arc::new(Semaphore::new(CONNECTIONS as usize)),
            shares: Share::ALL.map(|share| Arc::new(Semaphore::new(share.connections()))),
            watchdog: Watchdog::new(options.clone()),
            options: Arc::new(options),
        };
        Self { shared: Arc::new(shared), share: None }
    }

    /// A handle to the same connections, which uses only those of `share`.
    pub fn within_share(&self, share: Share) -> Self {
        Self { shared: self.shared.clone(), share: Some(self.shared.shares[share as usize].clone()) }
    }

    pub fn connect_options(&self) -> Arc<PgConnectOptions> {
        self.shared.options.clone()
    }

    pub async fn acquire(&self) -> sqlx::Result<Box<PgConnection>> {
        let (connection, checkout) = self.check_out().await?;
        Ok(Box::new(PgConnection::new(connection, checkout)))
    }

    pub async fn begin(&self) -> sqlx::Result<PgTransaction> {
        let (connection, checkout) = self.check_out().await?;
        PgTransaction::begin(connection, checkout, QUERY_DEADLINE).await
    }

    /// A transaction whose statements may take far longer than a call's.
    pub async fn begin_upkeep(&self) -> sqlx::Result<PgTransaction> {
        let (connection, checkout) = self.check_out().await?;
        let mut tx = PgTransaction::begin(connection, checkout, UPKEEP_DEADLINE).await?;
        sqlx::query!("SET LOCAL statement_timeout = '1h'").execute(&mut *tx).await?;
        Ok(tx)
    }

    /// Replaces every connection. Those that are in use finish their work first.
    pub fn renew(&self) {
        let generation = self.shared.current.lock().created;
        self.retire(generation);
    }

    async fn check_out(&self) -> sqlx::Result<(PoolConnection<Postgres>, Checkout)> {
        let share_permit = match &self.share {
            Some(share) => Some(take_permit(share, SHARE_WITHIN).await?),
            None => None,
        };
        let permit = take_permit(&self.shared.in_use, ACQUIRE_WITHIN).await?;
        loop {
            let Generation { pool, created } = self.shared.current.lock().clone();
            // This future can make a connection, and is many kilobytes large. Thousands of callers may be waiting above.
            match Box::pin(pool.acquire()).await {
                Ok(connection) => {
                    let checkout = Checkout {
                        pool: self.clone(),
                        generation: created,
                        _permit: permit,
                        _share_permit: share_permit,
                    };
                    return Ok((connection, checkout));
                }
                // This generation was retired during the wait.
                Err(sqlx::Error::PoolClosed) => {}
                // The permit shows that a connection should have been free.
                Err(error) => {
                    self.retire(created);
                    return Err(error);
                }
            }
        }
    }

    /// Replaces the generation that was created at this time, unless it is very young or has been replaced already.
    fn retire(&self, generation: Instant) {
        let mut current = self.shared.current.lock();
        if current.created != generation || generation.elapsed() < RENEW_AT_MOST_EVERY {
            return;
        }
        let old = std::mem::replace(&mut *current, Generation::new(&self.shared.options)).pool;
        while let Some(idle) = old.try_acquire() {
            drop(idle.detach());
        }
        // The call closes the pool. Its future would only wait for connections that may never come back.
        drop(old.close());
    }
}
