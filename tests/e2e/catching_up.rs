//! An agent that is behind its hub acts on nothing that the hub has since taken back.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use shipshape_lab::{Agent, Cluster, Gate, Hub, Link, Relay, eventually, output, until};

use crate::{fixtures::*, promises::*};

const STATE_SECRETS: &str = "/api/v1/namespaces/shipshape-system/secrets";

fn apply_without_waiting(hub: &Hub, manifests: &str) -> Result<String> {
    output(&mut hub.client("apply -f - --clusters *"), manifests)
}

#[test]
fn a_resume_and_a_looser_budget_take_effect_only_with_the_policies_of_that_moment() -> Result<()> {
    let cluster = Cluster::start("east")?;
    let hub = Hub::start()?;
    let relay = Relay::start(&[&hub])?;
    let mut agent = hub.join(&cluster, &relay.agent_flags())?;
    hub.apply(&budget(json!({"deletionsPerSecond": 0})))?;
    hub.apply(&documents(&[gc("undone").with("spec.paused", true), gc("deleted")]))?;
    hub.apply(&gc("undone").to_string())?;
    hub.run("halt")?;
    create_backlog(&cluster, 33)?;
    await_counts(&cluster, "deleted", json!({"resourcesPending": 33}))?;

    // This agent cannot store what the hub sends until the gate opens, and meanwhile hears all the rest.
    relay.set(Link::Cut);
    agent.process().stop(Signal::SIGTERM)?;
    let gate = Gate::start(&cluster, |call| call.starts_with("PUT") && call.ends_with("/shipshape-policies"))?;
    let _agent = Agent::start(&cluster, &format!("{} {}", relay.agent_flags(), gate.agent_flags()))?;
    await_renewals(&cluster, 2)?;
    hub.run("delete gcp deleted")?;
    hub.run("rollout undo gcp undone")?;
    apply_without_waiting(&hub, &budget(json!({"deletionsPerSecond": 100})))?;
    hub.run("resume")?;
    relay.set(Link::Up);
    let write = gate.next()?;
    assert_no_deletions(&cluster)?;
    drop(write);
    drop(gate);

    until("the resume is confirmed", true, || Ok(hub.get("clusters")?[0]["haltConfirmed"] == true))?;
    await_status(&cluster, &policy_path("undone"), "Paused", "")?;
    assert_no_deletions(&cluster)?;
    assert_eq!(temporary_config_maps(&cluster)?.len(), 33);
    hub.apply(&gc("new").to_string())?;
    await_sweep(&cluster, "default")
}

#[test]
fn a_budget_that_is_raised_or_deleted_frees_no_policy_that_was_deleted_first() -> Result<()> {
    let cluster = Cluster::start("east")?;
    let hub = Hub::start()?;
    let relay = Relay::start(&[&hub])?;
    let _agent = hub.join(&cluster, &relay.agent_flags())?;
    create_backlog(&cluster, 33)?;
    let raise_budget = || apply_without_waiting(&hub, &budget(json!({"deletionsPerSecond": 1000})));
    let delete_budget = || hub.run("delete budget all");
    let loosenings: [&dyn Fn() -> Result<String>; 2] = [&raise_budget, &delete_budget];
    for loosen in loosenings {
        hub.apply(&budget(json!({"deletionsPerSecond": 0})))?;
        hub.apply(&gc("bad").to_string())?;
        await_renewals(&cluster, 1)?;
        relay.set(Link::Cut);
        hub.await_state("east", "Disconnected")?;
        hub.run("delete gcp bad")?;
        loosen()?;
        relay.set(Link::Up);
        await_gone(&cluster, &policy_path("bad"))?;
        assert_eq!(temporary_config_maps(&cluster)?.len(), 33);
    }
    Ok(())
}

#[test]
fn a_cluster_that_is_restored_from_a_backup_deletes_nothing_until_the_hub_has_updated_it() -> Result<()> {
    let mut cluster = Cluster::start("east")?;
    let hub = Hub::start()?;
    let relay = Relay::start(&[&hub])?;
    let mut agent = hub.join(&cluster, &relay.agent_flags())?;
    hub.apply(&gc("deleted").to_string())?;
    cluster.back_up()?;
    hub.run("delete gcp deleted")?;
    hub.apply(&budget(json!({"deletionsPerSecond": 2})))?;
    await_gone(&cluster, &policy_path("deleted"))?;

    agent.process().stop(Signal::SIGKILL)?;
    relay.set(Link::Cut);
    cluster.restore()?;
    create_backlog(&cluster, 10)?;
    agent.start_again()?;
    await_status(&cluster, &policy_path("deleted"), "Halted", "gone back to an earlier state")?;
    assert_no_deletions(&cluster)?;
    relay.set(Link::Up);
    await_gone(&cluster, &policy_path("deleted"))?;
    hub.await_state("east", "Ready")?;
    assert_eq!(temporary_config_maps(&cluster)?.len(), 10);
    hub.apply(&gc("new").to_string())?;
    until("the backlog has gone", 0, || Ok(temporary_config_maps(&cluster)?.len()))?;
    assert_within_rate(&deletion_times(&[&cluster])?, 2.0, 2.0);

    // An agent that keeps its Lease through a restore still has the newer state. After a restore of more than ten
    // seconds it begins a new term, and has a doubt instead. It stores either for its successor.
    relay.set(Link::Cut);
    cluster.restore()?;
    await_renewals(&cluster, 2)?;
    let has_kept_lease = eventually("the agent has noticed the restore", || {
        let status = cluster.get(&policy_path("deleted"))?["status"].take();
        ensure!(status["phase"] == "Error" || status["phase"] == "Halted", "{status}");
        Ok(status["phase"] == "Error")
    })?;
    if has_kept_lease {
        await_status(&cluster, &policy_path("new"), "Active", "")?;
        await_status(&cluster, &policy_path("deleted"), "Error", "the hub did not send this")?;
    } else {
        await_status(&cluster, &policy_path("deleted"), "Halted", "gone back to an earlier state")?;
    }
    await_renewals(&cluster, 2)?;
    agent.process().stop(Signal::SIGTERM)?;
    let _successor = Agent::start(&cluster, &relay.agent_flags())?;
    create_backlog(&cluster, 3)?;
    let (policy, phase) = if has_kept_lease { ("new", "Active") } else { ("deleted", "Halted") };
    await_counts(&cluster, policy, json!({"phase": phase, "resourcesPending": 3}))
}

#[test]
fn a_new_agent_with_no_hub_in_reach_does_not_trust_a_cluster_that_was_long_without_one() -> Result<()> {
    let cluster = Cluster::start("east")?;
    let hub = Hub::start()?;
    let relay = Relay::start(&[&hub])?;
    let mut agent = hub.join(&cluster, &relay.agent_flags())?;
    hub.apply(&gc("deleted").to_string())?;
    agent.process().stop(Signal::SIGTERM)?;
    hub.run("delete gcp deleted")?;
    relay.set(Link::Cut);
    // This is how last night's backup leaves the Lease.
    let lease = "/apis/coordination.k8s.io/v1/namespaces/shipshape-system/leases/shipshape-agent";
    cluster.patch(lease, &json!({"spec": {"renewTime": "2026-01-01T00:00:00.000000Z"}}))?;
    create_backlog(&cluster, 5)?;

    // The second agent finds a fresh Lease, and must wait all the same.
    for _ in 0..2 {
        let mut agent = Agent::start(&cluster, &relay.agent_flags())?;
        await_status(&cluster, &policy_path("deleted"), "Halted", "may have been restored")?;
        assert_no_deletions(&cluster)?;
        agent.process().stop(Signal::SIGTERM)?;
    }
    let _agent = Agent::start(&cluster, &relay.agent_flags())?;
    relay.set(Link::Up);
    await_gone(&cluster, &policy_path("deleted"))?;
    assert_eq!(temporary_config_maps(&cluster)?.len(), 5);
    hub.apply(&gc("new").to_string())?;
    await_sweep(&cluster, "default")
}

#[test]
fn a_halt_that_was_lifted_does_not_come_back_with_a_backup() -> Result<()> {
    let mut cluster = Cluster::start("east")?;
    let hub = Hub::start()?;
    let agent = hub.join(&cluster, "")?;
    hub.run("halt")?;
    cluster.back_up()?;
    hub.run("resume")?;
    hub.apply(&gc("maps").to_string())?;
    drop(agent);
    cluster.restore()?;
    let _agent = Agent::start(&cluster, &hub.agent_flags())?;
    await_sweep(&cluster, "default")
}

#[test]
fn removing_a_cluster_ends_the_hubs_policies_there_also_if_its_agent_hears_of_it_later() -> Result<()> {
    let [east, west] = Cluster::start_all(["east", "west"])?;
    let hub = Hub::start()?;
    let _connected = hub.join(&east, "")?;
    let mut away = hub.join(&west, "")?;
    let api_version = shipshape_crds::Kind::RabbitmqCluster.api_version();
    let brokers = json!({"apiVersion": api_version, "kind": "RabbitmqCluster", "metadata": {"name": "mq"}});
    hub.apply(&documents(&[gc("maps"), brokers]))?;
    let sets = "/apis/apps/v1/namespaces/default/statefulsets";
    until("the brokers are there", 1, || Ok(east.names(sets)?.len()))?;

    hub.run("halt --clusters name=west")?;
    west.apply(&gc("own").to_string())?;
    away.process().stop(Signal::SIGTERM)?;
    hub.run("cluster remove east")?;
    hub.run("cluster remove west")?;
    create_backlog(&west, 3)?;
    await_gone(&east, &policy_path("maps"))?;
    create_backlog(&east, 3)?;
    assert_no_deletions(&east)?;
    away.start_again()?;
    await_gone(&west, &policy_path("maps"))?;
    await_status(&west, &policy_path("own"), "Halted", "removed from its hub while under a halt or a budget")?;
    assert_no_deletions(&west)?;
    for cluster in [&east, &west] {
        assert_eq!(temporary_config_maps(cluster)?.len(), 3);
        assert_eq!(cluster.kubectl("get rmq -l !shipshape.dev/mirror -o name", "")?.lines().count(), 1);
    }
    assert_eq!(east.names(sets)?.len(), 1);
    Ok(())
}

#[test]
fn policies_far_beyond_one_secret_are_kept_and_a_freeze_and_a_removal_still_get_through() -> Result<()> {
    let cluster = Cluster::start("east")?;
    let mut hub = Hub::start()?;
    let mut agent = hub.join(&cluster, "")?;
    let heavy = |number: usize| {
        let noise: String = (0..5500).map(|_| uuid::Uuid::new_v4().simple().to_string()).collect();
        gc(&format!("heavy-{number}")).with("metadata.annotations.noise", noise).with("spec.paused", true)
    };
    let heavy: Vec<Value> = (0..20).map(heavy).collect();
    hub.apply(&documents(&heavy))?;
    hub.apply(&documents(&[gc("kept"), gc("removed")]))?;
    hub.run("delete gcp removed")?;
    hub.apply(&budget(json!({"freezes": [{"start": "2020-01-01", "end": "2999-01-01"}]})))?;
    await_gone(&cluster, &policy_path("removed"))?;

    hub.process().stop(Signal::SIGTERM)?;
    agent.process().stop(Signal::SIGKILL)?;
    cluster.delete(&policy_path("heavy-19"))?;
    create_backlog(&cluster, 2)?;
    agent.start_again()?;
    await_status(&cluster, &policy_path("heavy-19"), "Paused", "")?;
    await_counts(&cluster, "kept", json!({"phase": "Frozen", "resourcesPending": 2}))?;

    hub.start_again()?;
    let parts =
        || anyhow::Ok(cluster.names(STATE_SECRETS)?.iter().filter(|name| name.contains("policies-part")).count());
    assert!(parts()? >= 6);
    for number in 0..20 {
        hub.run(&format!("delete gcp heavy-{number}"))?;
    }
    until("no part is left behind", 0, parts)
}

#[test]
fn an_agent_that_cannot_store_a_delivery_changes_nothing_until_it_can() -> Result<()> {
    let cluster = Cluster::start("east")?;
    let hub = Hub::start()?;
    let _agent = hub.join(&cluster, "")?;
    hub.apply(&documents(&[gc("removed"), gc("idle").with("spec.ttl.secondsAfterCreation", 3600)]))?;
    await_sweep(&cluster, "default")?;
    let secret = format!("{STATE_SECRETS}/shipshape-policies");
    cluster.patch(&secret, &json!({"immutable": true}))?;
    hub.run("delete gcp removed")?;
    await_status(&cluster, &policy_path("removed"), "Halted", "cannot store what the hub has sent")?;
    create_backlog(&cluster, 2)?;
    assert_no_deletions(&cluster)?;
    cluster.delete(&secret)?;
    await_gone(&cluster, &policy_path("removed"))?;
    await_counts(&cluster, "idle", json!({"phase": "Active", "resourcesPending": 2}))
}

#[test]
fn thousands_of_new_policies_do_not_stop_one_that_is_running() -> Result<()> {
    const ARRIVALS: usize = 2000;
    let cluster = Cluster::start("east")?;
    let hub = Hub::start()?;
    let _agent = hub.join(&cluster, "")?;
    hub.apply(&gc("running").to_string())?;
    let idle = |number: usize| {
        gc(&format!("idle-{number}")).with("spec.targetResource.labelSelector.matchLabels.temp", number.to_string())
    };
    apply_without_waiting(&hub, &documents(&Vec::from_iter((0..ARRIVALS).map(idle))))?;

    let mirrors = "/apis/gc.kube-zen.io/v1alpha1/garbagecollectionpolicies";
    let are_all_active = || {
        // The list is large, so it is read only once enough statuses have been written.
        if cluster.calls()?.iter().filter(|call| call.is_write() && call.uri.contains("/status")).count() <= ARRIVALS {
            return Ok(false);
        }
        let listed = cluster.get(mirrors)?;
        let policies = listed["items"].as_array().context("a list has items")?;
        anyhow::Ok(policies.iter().filter(|policy| policy["status"]["phase"] == "Active").count() > ARRIVALS)
    };
    let started = Instant::now();
    loop {
        let sweep = Instant::now();
        await_sweep(&cluster, "default")?;
        assert!(sweep.elapsed() < Duration::from_secs(20), "a deletion took {:?}", sweep.elapsed());
        if are_all_active()? {
            return Ok(());
        }
        assert!(started.elapsed() < Duration::from_secs(600), "the new policies never all became Active");
    }
}
