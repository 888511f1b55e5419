//! What runs, and when a change takes effect: before the store is written, or only after.

use std::sync::Arc;

use shipshape_core::sync::{Doubt, Order};
use shipshape_crds::status::Phase;
use shipshape_proto::v1::PolicyRevision;

use super::{
    Policies,
    testing::{Scene, commit, local_resource, mirror, removal, revision, select, stopped_phase, upserts},
};
use crate::{cluster::testing::A_LONG_TIME, policy::Policy};

fn versions(running: &[Arc<Policy>]) -> Vec<&str> {
    running.iter().map(|policy| policy.version.as_str()).collect()
}

fn halt() -> Order {
    Order { serial: 1, halt: Some("halt-1".into()), ..Order::default() }
}

/// A policy set in which revision 1 of the hub's policy `jobs` runs.
async fn with_one_policy(scene: &mut Scene) -> (Arc<Policies>, Arc<Policy>) {
    scene.objects.lock().resources = vec![mirror("jobs")];
    let policies = scene.load().await;
    scene.store(commit(&policies, 1, upserts([revision("jobs", 1)]))).await;
    let running = select(&policies).await;
    assert_eq!(versions(&running), ["jobs-1"]);
    assert!(policies.is_in_force(&running[0]));
    (policies, running[0].clone())
}

#[tokio::test]
async fn after_a_restart_only_stored_policies_with_their_own_mirrors_run() {
    let mut scene = Scene::new().await;
    scene.objects.lock().resources = vec![mirror("mirrored"), local_resource("taken"), mirror("never-sent")];
    let revisions = ["mirrored", "taken", "unmirrored"].map(|name| revision(name, 1));
    let first = scene.load().await;
    scene.store(commit(&first, 1, upserts(revisions))).await;
    drop(first);

    let policies = scene.load().await;
    assert_eq!(versions(&select(&policies).await), ["mirrored-1"]);
    assert_eq!(stopped_phase(&policies, "taken"), Some(Phase::Conflict));
    assert_eq!(stopped_phase(&policies, "never-sent"), Some(Phase::Error));
    assert_eq!(stopped_phase(&policies, "unmirrored"), None);
    assert!(!policies.is_halted());
}

#[tokio::test]
async fn an_agent_without_a_hub_pauses_the_stored_policies() {
    let mut scene = Scene::new().await;
    with_one_policy(&mut scene).await;

    scene.config.hub = None;
    let policies = scene.load().await;
    assert!(select(&policies).await.is_empty());
    assert_eq!(stopped_phase(&policies, "jobs"), Some(Phase::Paused));
}

#[tokio::test]
async fn a_halt_takes_effect_before_it_is_stored_and_outlasts_a_restart_once_it_is() {
    let mut scene = Scene::new().await;
    let (policies, _) = with_one_policy(&mut scene).await;
    assert!(!policies.permits.is_halted());

    policies.hear_order(&halt(), true);
    assert!(policies.permits.is_halted());
    scene.fail_to_store(policies.store_order(&halt())).await;
    assert!(policies.is_halted());

    scene.store(policies.store_order(&halt())).await;
    assert!(scene.load().await.permits.is_halted());
}

#[tokio::test]
async fn a_resume_takes_effect_only_once_it_is_stored() {
    let mut scene = Scene::new().await;
    let (policies, _) = with_one_policy(&mut scene).await;
    policies.hear_order(&halt(), true);
    scene.store(policies.store_order(&halt())).await;

    let resume = Order { serial: 2, ..Order::default() };
    policies.hear_order(&resume, true);
    scene.fail_to_store(policies.store_order(&resume)).await;
    assert!(policies.permits.is_halted(), "the write failed");

    let mut storing = Box::pin(policies.store_order(&resume));
    let write = scene.await_write(&mut storing).await;
    assert!(policies.permits.is_halted(), "the write has no answer yet");

    scene.complete(write);
    storing.await.unwrap();
    assert!(!policies.permits.is_halted());
    assert!(!scene.load().await.permits.is_halted());
}

#[tokio::test]
async fn a_withdrawn_revision_is_out_of_force_before_the_running_list_follows() {
    let mut scene = Scene::new().await;
    let (policies, policy) = with_one_policy(&mut scene).await;

    scene.store(commit(&policies, 2, removal("jobs"))).await;
    assert_eq!(versions(&policies.running().borrow()), ["jobs-1"]);
    assert!(!policies.is_in_force(&policy));
    assert!(select(&policies).await.is_empty());
    assert!(policies.list().is_empty(), "the mirror, which is still there, must not pass for a local policy");
}

#[tokio::test]
async fn a_replaced_revision_is_out_of_force() {
    let mut scene = Scene::new().await;
    let (policies, policy) = with_one_policy(&mut scene).await;

    scene.store(commit(&policies, 2, upserts([revision("jobs", 2)]))).await;
    assert!(!policies.is_in_force(&policy));
    assert_eq!(versions(&select(&policies).await), ["jobs-2"]);
}

#[tokio::test]
async fn an_unreadable_revision_is_rejected_and_the_last_one_stays_in_force() {
    let mut scene = Scene::new().await;
    let (policies, policy) = with_one_policy(&mut scene).await;

    let unreadable = PolicyRevision { document: "{}".into(), ..revision("jobs", 2) };
    scene.store(commit(&policies, 2, upserts([unreadable]))).await;
    assert!(policies.is_in_force(&policy));

    policies.replace_hub_view(vec![]);
    let view = policies.hub_view().borrow().clone().unwrap();
    let statuses: Vec<_> = view.values().map(|status| (status.revision_id.as_str(), status.phase.as_str())).collect();
    assert_eq!(statuses, [("jobs-2", Phase::Rejected.as_str())]);
}

#[tokio::test]
async fn a_store_from_a_backup_stops_the_cluster_until_the_next_commit() {
    let mut scene = Scene::new().await;
    let (policies, _) = with_one_policy(&mut scene).await;
    let backup = scene.objects.lock().store.clone();
    scene.store(commit(&policies, 2, removal("jobs"))).await;

    scene.objects.lock().store = backup;
    let restored = scene.load().await;
    assert_eq!(restored.halt_cause(), Some(Doubt::Restored.to_string()));
    assert!(restored.permits.is_halted());

    scene.store(commit(&restored, 2, removal("jobs"))).await;
    assert!(!restored.permits.is_halted());
    assert!(!scene.load().await.permits.is_halted());
}

#[tokio::test]
async fn a_commit_that_cannot_be_stored_changes_no_policy_and_stops_the_cluster() {
    let mut scene = Scene::new().await;
    let (policies, policy) = with_one_policy(&mut scene).await;
    let before = policies.accepted.lock().clone();

    scene.fail_to_store(commit(&policies, 2, upserts([revision("jobs", 2)]))).await;
    assert_eq!(*policies.accepted.lock(), before);
    assert!(policies.is_in_force(&policy));
    assert_eq!(policies.halt_cause(), Some(Doubt::Unstored.to_string()));
    assert!(policies.permits.is_halted());
    assert!(!scene.load().await.is_halted(), "a failed write is not counted, so the store does not look restored");

    scene.store(commit(&policies, 2, upserts([revision("jobs", 2)]))).await;
    assert!(!policies.is_in_force(&policy));
    assert!(!policies.permits.is_halted());
}

#[tokio::test]
async fn a_commit_stores_the_halt_that_has_been_heard() {
    let mut scene = Scene::new().await;
    let (policies, _) = with_one_policy(&mut scene).await;

    policies.hear_order(&halt(), true);
    scene.store(commit(&policies, 2, removal("jobs"))).await;
    assert!(scene.load().await.is_halted());
}

#[tokio::test]
async fn after_a_failed_write_even_an_order_that_changes_nothing_is_written() {
    let mut scene = Scene::new().await;
    let (policies, _) = with_one_policy(&mut scene).await;
    scene.store(policies.store_order(&halt())).await;

    scene.fail_to_store(policies.store_order(&Order::default())).await;
    scene.store(policies.store_order(&halt())).await;
    assert!(scene.load().await.is_halted());
}

/// Lets a leader check its store, and completes its writes. Returns how many there were.
async fn let_repair(scene: &mut Scene, policies: &Policies) -> usize {
    let mut keeping = Box::pin(policies.keep_stored());
    let mut writes = 0;
    loop {
        tokio::select! {
            never = &mut keeping => match never {},
            write = scene.next_write() => scene.complete(write),
            () = tokio::time::sleep(A_LONG_TIME / 2) => return writes,
        }
        writes += 1;
    }
}

#[tokio::test]
async fn a_leader_that_wrote_nothing_still_notices_a_restore() {
    let mut scene = Scene::new().await;
    let (first, _) = with_one_policy(&mut scene).await;
    let backup = scene.objects.lock().store.clone();
    scene.store(commit(&first, 2, removal("jobs"))).await;

    let other_pod = tempfile::tempdir().unwrap();
    scene.config.state_dir = other_pod.path().into();
    let second = scene.load().await;
    assert_eq!(let_repair(&mut scene, &second).await, 0);

    scene.objects.lock().store = backup;
    assert_eq!(scene.load().await.halt_cause(), Some(Doubt::Restored.to_string()));
}

#[tokio::test]
async fn a_new_mark_on_the_lease_stops_every_leader_until_the_next_commit() {
    let mut scene = Scene::new().await;
    scene.lease.mark_unattended("at the installation");
    with_one_policy(&mut scene).await;
    assert!(!scene.load().await.is_halted());

    scene.lease.mark_unattended("after the restore");
    assert!(scene.load().await.is_halted());
    let second = scene.load().await;
    assert_eq!(second.halt_cause(), Some(Doubt::Unattended.to_string()), "the first has stored nothing");
    assert_eq!(let_repair(&mut scene, &second).await, 1);
    assert!(scene.load().await.is_halted());

    scene.store(commit(&second, 2, removal("jobs"))).await;
    assert!(!scene.load().await.is_halted());
}

#[tokio::test]
async fn a_leader_that_lives_through_a_restore_stores_its_newer_state_for_its_successor() {
    let mut scene = Scene::new().await;
    let (policies, policy) = with_one_policy(&mut scene).await;
    let backup = scene.objects.lock().store.clone();
    scene.store(commit(&policies, 2, removal("jobs"))).await;

    scene.objects.lock().store = backup;
    scene.lease.mark_unattended("after the restore");
    assert_eq!(let_repair(&mut scene, &policies).await, 1);
    let successor = scene.load().await;
    assert!(!successor.is_halted());
    assert!(!successor.is_in_force(&policy));
}
