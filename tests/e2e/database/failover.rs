//! PostgreSQL goes silent, turns read-only, is slow, or stands behind a pooler.

use std::{
    fs,
    os::unix::fs::symlink,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::Result;
use shipshape_lab::{Cluster, Database, Hub, Link, Relay, eventually, free_port, http_get, output, tools, until};

use crate::fixtures::*;

const RECOVERS_WITHIN: Duration = Duration::from_secs(30);

fn readiness(hub: &Hub) -> Result<String> {
    http_get(&format!("http://{}/readyz", hub.http_address()))
}

/// How many statements have been waiting for a lock for at least so many seconds. A new hub builds its rank indexes
/// concurrently, which waits for every older transaction, and that is not counted.
fn blocked(database: &Database, seconds: u32) -> Result<u32> {
    let is_waiting = "wait_event_type = 'Lock' AND wait_event <> 'virtualxid'";
    let condition = format!("{is_waiting} AND query_start < now() - interval '{seconds}s'");
    Ok(database.sql(&format!("SELECT count(*) FROM pg_stat_activity WHERE {condition}"))?.parse()?)
}

fn while_locked<T>(database: &Database, tables: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    const HOLDER: &str = "FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    std::thread::scope(|scope| {
        scope.spawn(|| database.sql(&format!("BEGIN; LOCK TABLE {tables}; SELECT pg_sleep(300)")));
        until("the lock is held", "1", || database.sql(&format!("SELECT count(*) {HOLDER}")))?;
        let result = work();
        database.sql(&format!("SELECT pg_terminate_backend(pid) {HOLDER}"))?;
        result
    })
}

fn assert_recovers(hub: &Hub, cluster: &Cluster, started: Instant) -> Result<()> {
    eventually("the hub is ready", || readiness(hub))?;
    eventually("a halt is confirmed", || hub.run("halt"))?;
    assert!(started.elapsed() < RECOVERS_WITHIN, "it took {:?}", started.elapsed());
    await_status(cluster, &policy_path("maps"), "Halted", "").map(drop)
}

#[test]
fn connections_that_go_silent_in_mid_query_are_replaced_and_a_halt_gets_through() -> Result<()> {
    let cluster = Cluster::start("east")?;
    let database = Database::start()?;
    let address = format!("127.0.0.1:{}", free_port()?);
    let relay = Relay::between(&address, vec![database.listen()?])?;
    let hub = database.hub_through(&address)?;
    let _agent = hub.join(&cluster, "")?;
    hub.apply(&gc("maps").to_string())?;

    let calls = while_locked(&database, "tokens", || {
        let call = |_| hub.client("get clusters").stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let calls = (0..16).map(call).collect::<Result<Vec<_>, _>>()?;
        until("every connection is in mid-query", 16, || blocked(&database, 0))?;
        relay.set(Link::Silent);
        Ok(calls)
    })?;
    assert_fails(readiness(&hub), "503");
    relay.set(Link::Up);
    assert_recovers(&hub, &cluster, Instant::now())?;
    for mut call in calls {
        assert!(!call.wait()?.success());
    }
    Ok(())
}

#[test]
fn a_hub_that_cannot_write_says_so_and_recovers_with_its_database() -> Result<()> {
    let cluster = Cluster::start("east")?;
    let database = Database::start()?;
    let hub = database.hub("")?;
    let _agent = hub.join(&cluster, "")?;
    hub.apply(&gc("maps").to_string())?;

    // Only new connections take this setting, and they keep it when it is taken back.
    let set_read_only = |value: &str| {
        database.sql(&format!(
            "SET default_transaction_read_only = off;\nALTER DATABASE fleet SET default_transaction_read_only = {value}"
        ))
    };
    set_read_only("on")?;
    database.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'shipshape-hub'")?;
    until("doctor names the cause", true, || {
        let doctor = hub.client("doctor").output()?;
        Ok(!doctor.status.success() && String::from_utf8(doctor.stdout)?.contains("read-only"))
    })?;
    assert_fails(readiness(&hub), "503");
    until("listings still work", ["east"], || Ok(sorted_column(&hub.get("clusters")?, "name")))?;

    set_read_only("off")?;
    assert_recovers(&hub, &cluster, Instant::now())?;
    hub.run("doctor").map(drop)
}

#[test]
fn after_a_switchover_no_connection_stays_on_the_old_primary() -> Result<()> {
    let cluster = Cluster::start("east")?;
    let old = Database::start()?;
    let new = Database::start()?;
    // The link stands for a name that follows the primary.
    let folder = tempfile::tempdir()?;
    let primary = folder.path().join("primary");
    symlink(old.socket_folder(), &primary)?;
    let hub = old.hub_at(&format!("postgres:///fleet?user=shipshape&host={}", primary.display()), "")?;
    let _agent = hub.join(&cluster, "")?;
    hub.apply(&gc("maps").to_string())?;

    let dump = folder.path().join("dump");
    output(tools::command("pg_dump").args(["--format=custom", &old.url, "--file"]).arg(&dump), "")?;
    output(tools::command("pg_restore").args(["--dbname", &new.url]).arg(&dump), "")?;
    fs::remove_file(&primary)?;
    symlink(new.socket_folder(), &primary)?;
    // The old server closes no connection, and the listener's has nothing to write.
    old.sql("ALTER SYSTEM SET default_transaction_read_only = on;\nSELECT pg_reload_conf()")?;

    let started = Instant::now();
    until("the new server sees the cluster", "1", || new.sql("SELECT count(*) FROM connected_clusters"))?;
    assert_recovers(&hub, &cluster, started)?;
    assert_eq!(new.sql("SELECT halted FROM clusters")?, "t");
    Ok(())
}

#[test]
fn a_slow_query_and_a_slow_migration_are_not_taken_for_lost_ones() -> Result<()> {
    let database = Database::start()?;
    let first = database.hub("")?;
    std::thread::scope(|scope| {
        let slow_call = scope.spawn(|| {
            let call = while_locked(&database, "tokens, _sqlx_migrations", || {
                let call = first.client("cluster add east").stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
                until("both have waited for longer than a lost one would", 2, || blocked(&database, 10))?;
                Ok(call)
            });
            anyhow::Ok(call?.wait()?)
        });
        until("the call is held up", 1, || blocked(&database, 0))?;
        database.hub("")?;
        assert!(slow_call.join().expect("it does not panic")?.success());
        Ok(())
    })
}

#[test]
fn a_pooler_must_keep_sessions() -> Result<()> {
    let database = Database::start()?;
    let folder = tempfile::tempdir()?;
    for settings in ["pool_mode = transaction", "pool_mode = transaction\nserver_round_robin = 1\nmin_pool_size = 4"] {
        let (_pooler, address) = database.pooler(settings)?;
        let flags = format!("--database-url {}", Database::url_through(&address));
        assert_fails(output(&mut super::hub_in(folder.path(), &flags)?, ""), "a pooler in transaction mode");
    }

    let (_pooler, address) = database.pooler("pool_mode = session")?;
    let hub = database.hub_through(&address)?;
    hub.run("cluster add east")?;
    hub.run("doctor")?;
    let listeners = "SELECT count(*) FROM pg_locks JOIN pg_database d ON d.oid = database
                     WHERE locktype = 'advisory' AND mode = 'ShareLock' AND datname = 'fleet'";
    until("its listener holds the replica's lock", "1", || database.sql(listeners))
}
