//! Which holds, listings and approvals carry over to a new revision or a new leader, and which do not.

use std::{collections::BTreeSet, ops::Range};

use jiff::SignedDuration;
use serde_json::json;
use shipshape_core::cleanup::{MaxDue, Protections};
use shipshape_crds::{Document, Spec};

use super::{listings::Listing, *};
use crate::{
    cleanup::{context::Context, hold::fingerprint},
    metrics::Metrics,
    policies::testing::Scene,
    policy::HUB_LINEAGE,
};

const NOW: Timestamp = Timestamp::UNIX_EPOCH;
const HOUR: SignedDuration = SignedDuration::from_hours(1);

/// A revision of a hub's policy. A shorter TTL makes it wider.
fn revision(version: &str, ttl_seconds: u32) -> Policy {
    let manifest = json!({
        "apiVersion": "gc.kube-zen.io/v1alpha1",
        "kind": "GarbageCollectionPolicy",
        "metadata": {"namespace": "team", "name": "old-pods"},
        "spec": {"targetResource": {"apiVersion": "v1", "kind": "Pod"}, "ttl": {"secondsAfterCreation": ttl_seconds}},
    });
    let document = Document::parse(&manifest).unwrap();
    let matching = document.matching();
    let draft = Arc::into_inner(Policy::with_draft(document.key, document.spec, &[]).remove(0)).unwrap();
    Policy {
        lineage: HUB_LINEAGE.into(),
        version: version.into(),
        revision: version.parse().unwrap(),
        matching,
        ..draft
    }
}

fn spec(policy: &Policy) -> &GcSpec {
    let Spec::Gc(spec) = &policy.spec else { panic!("not a clean-up policy") };
    spec
}

fn breadth(policy: &Policy) -> Breadth {
    Breadth::of(&policy.key, spec(policy), &policy.matching)
}

fn begin(holds: &Holds, policy: &Policy) -> Arc<Mutex<Hold>> {
    holds.begin(policy, spec(policy), NOW, || false)
}

fn backlog(names: Range<u64>) -> Vec<Wanted> {
    names.map(|name| Wanted { name, is_backlog: true }).collect()
}

/// Holds in which the policy is held for the objects 0 to 299, with one object approved.
fn holding(policy: &Policy) -> Holds {
    let holds = Holds::default();
    let hold = begin(&holds, policy);
    assert!(hold.lock().guard.review(u64::from(MaxDue::Default.objects()) + 1, None, NOW));
    hold.lock().approved.insert(fingerprint("uid-1"));
    holds.shared.lock().held_objects.remember(PolicyId::of(policy), policy.revision, MaxDue::Default, &backlog(0..300));
    holds
}

fn approval(policy: &Policy, uid: &str) -> Approval<PolicyId> {
    Approval {
        policy: PolicyId::of(policy),
        breadth: breadth(policy),
        objects: vec![fingerprint(uid)],
        expires: NOW + HOUR,
        is_immediate: false,
    }
}

/// The objects of the approvals that the policy takes up at `now`.
fn taken(holds: &Holds, policy: &Policy, now: Timestamp) -> Vec<Fingerprint> {
    let approvals = holds.shared.lock().approvals.take(&PolicyId::of(policy), &breadth(policy), now);
    approvals.into_iter().flat_map(|approval| approval.objects).collect()
}

fn listing(policy: &Policy) -> Listing {
    Listing { policy: PolicyId::of(policy), version: None, breadth: breadth(policy), objects: vec![] }
}

#[test]
fn a_new_leader_goes_on_with_the_holds_and_the_approvals() {
    let policy = revision("1", 60);
    let old_leader = holding(&policy);
    old_leader.add_approval(approval(&policy, "uid-2"), NOW);
    let stored = serde_json::to_string(&old_leader.snapshot(NOW)).unwrap();

    let new_leader = Holds::default();
    new_leader.restore(&serde_json::from_str(&stored).unwrap());
    let hold = begin(&new_leader, &policy);
    assert_eq!(hold.lock().guard.held_by, Some(MaxDue::Default));
    assert_eq!(hold.lock().approved, BTreeSet::from([fingerprint("uid-1")]));
    assert_eq!(taken(&new_leader, &policy, NOW), [fingerprint("uid-2")]);
}

#[test]
fn approved_objects_pass_to_a_narrower_revision_but_not_to_a_wider_one() {
    let holds = holding(&revision("1", 60));
    assert_eq!(begin(&holds, &revision("2", 120)).lock().approved.len(), 1);
    assert!(begin(&holds, &revision("3", 30)).lock().approved.is_empty());
}

#[test]
fn a_policy_that_has_gone_leaves_nothing_to_an_operators_new_one_of_its_name() {
    let policy = revision("1", 60);
    let holds = holding(&policy);
    holds.retain(|_| false, NOW);
    let hold = begin(&holds, &revision("2", 60));
    assert_eq!(hold.lock().guard, Guard::of_new_policy(breadth(&policy)));
    assert!(hold.lock().approved.is_empty());
}

fn deployers(version: &str) -> Policy {
    Policy { keeps_holds: true, ..revision(version, 60) }
}

fn admits(holds: &Holds, wanted: &[Wanted], now: Timestamp) -> bool {
    holds.shared.lock().held_objects.admit(wanted, now).is_ok()
}

fn next_leader(holds: &Holds) -> Holds {
    let stored = serde_json::to_string(&holds.snapshot(NOW)).unwrap();
    let next = Holds::default();
    next.restore(&serde_json::from_str(&stored).unwrap());
    next
}

#[test]
fn only_an_operators_later_revision_releases_a_hold() {
    let holds = holding(&revision("1", 60));
    let other_variant = Policy { version: "1b".into(), ..revision("1", 60) };
    for policy in [other_variant, deployers("2")] {
        assert_eq!(begin(&holds, &policy).lock().shares_since, Some(NOW));
        assert!(!admits(&holds, &backlog(0..51), NOW));
    }
    assert_eq!(begin(&holds, &revision("3", 60)).lock().shares_since, None);
    assert!(admits(&holds, &backlog(0..300), NOW));
}

#[test]
fn the_parts_of_a_held_backlog_count_together_even_under_a_new_leader() {
    let holds = holding(&revision("1", 60));
    begin(&holds, &deployers("2"));
    assert!(admits(&holds, &backlog(0..30), NOW));
    let holds = next_leader(&holds);
    assert_eq!(begin(&holds, &deployers("2")).lock().shares_since, Some(NOW));
    assert!(!admits(&holds, &backlog(30..60), NOW + HOUR));
    assert!(admits(&holds, &backlog(0..50), NOW + HOUR));
    assert!(!admits(&holds, &backlog(50..51), NOW + HOUR));
    assert!(admits(&holds, &backlog(300..9000), NOW + HOUR), "no hold covers these");
}

#[test]
fn a_narrower_revision_that_is_held_too_forgets_none_of_the_first_holds_objects() {
    let holds = holding(&revision("1", 60));
    let narrower = deployers("2");
    begin(&holds, &narrower);
    holds.shared.lock().held_objects.remember(PolicyId::of(&narrower), 2, MaxDue::Policy(70), &backlog(0..80));
    begin(&holds, &deployers("3"));
    assert!(!admits(&holds, &backlog(200..251), NOW));
}

#[test]
fn held_objects_that_fall_due_later_go_steadily_but_not_in_a_burst() {
    let later = |names: Range<u64>| names.map(|name| Wanted { name, is_backlog: false }).collect::<Vec<_>>();
    let holds = holding(&revision("1", 60));
    for minute in 0..10 {
        let now = NOW + SignedDuration::from_mins(minute as i64);
        assert!(admits(&holds, &later(minute * 26..minute * 26 + 26), now));
        assert!(!admits(&holds, &later(270..300), now));
    }
}

#[test]
fn approved_objects_do_not_count() {
    let holds = holding(&revision("1", 60));
    holds.shared.lock().held_objects.approve(0..200);
    assert!(admits(&holds, &backlog(0..250), NOW));
    assert!(!admits(&holds, &backlog(250..251), NOW));
}

#[test]
fn the_objects_of_a_withdrawn_policy_are_remembered_for_a_week_and_its_old_revision_releases_nothing() {
    let holds = holding(&revision("1", 60));
    holds.retain(|_| false, NOW);
    let holds = next_leader(&holds);
    assert_eq!(begin(&holds, &revision("1", 60)).lock().shares_since, Some(NOW));
    assert!(!admits(&holds, &backlog(0..51), NOW + HOUR * 167));
    assert!(admits(&holds, &backlog(0..51), NOW + HOUR * 168));
}

#[test]
fn the_week_does_not_pass_while_the_policy_is_paused() {
    let policy = revision("1", 60);
    let holds = holding(&policy);
    holds.shared.lock().held_objects.start_expiry(&PolicyId::of(&policy), NOW);
    let paused = GcSpec { paused: true, ..spec(&policy).clone() };
    holds.begin(&deployers("2"), &paused, NOW, || false);
    assert!(!admits(&holds, &backlog(0..51), NOW + HOUR * 9000));
}

#[test]
fn an_approval_is_taken_once_and_only_by_the_revision_that_was_shown() {
    let policy = revision("1", 60);
    let holds = Holds::default();
    holds.add_approval(approval(&policy, "uid-1"), NOW);

    assert!(taken(&holds, &revision("2", 30), NOW).is_empty());
    assert!(taken(&holds, &policy, NOW + HOUR).is_empty());
    assert_eq!(taken(&holds, &policy, NOW), [fingerprint("uid-1")]);
    assert!(taken(&holds, &policy, NOW).is_empty());
}

#[test]
fn a_newer_approval_replaces_one_that_still_waits() {
    let policy = revision("1", 60);
    let holds = Holds::default();
    holds.add_approval(approval(&policy, "uid-1"), NOW);
    holds.add_approval(approval(&policy, "uid-2"), NOW);
    assert_eq!(taken(&holds, &policy, NOW), [fingerprint("uid-2")]);
}

#[tokio::test(start_paused = true)]
async fn a_listing_serves_one_approval_of_its_own_policy_within_an_hour() {
    let policy = revision("1", 60);
    let id = PolicyId::of(&policy);
    let local_namesake = PolicyId { is_local: true, ..id.clone() };
    let mut listings = Listings::default();

    let first = listings.remember(listing(&policy));
    assert!(listings.take(&first, &local_namesake).is_none());
    assert!(listings.take(&first, &id).is_some());
    assert!(listings.take(&first, &id).is_none());

    let second = listings.remember(listing(&policy));
    tokio::time::advance(HOUR.unsigned_abs()).await;
    assert!(listings.take(&second, &id).is_none());
}

fn context_of(scene: &Scene) -> Context {
    let protections = Protections {
        own_namespace: scene.config.namespace.clone(),
        allow_system_namespaces: false,
        protected_namespaces: vec![],
        unarchived_kinds: vec![],
    };
    Context {
        api: scene.api.clone(),
        config: Arc::new(scene.config.clone()),
        lease: scene.lease.clone(),
        metrics: Arc::new(Metrics::new()),
        protections: Arc::new(protections),
    }
}

#[tokio::test]
async fn after_a_write_with_no_answer_the_holds_are_written_even_if_they_are_back_as_they_were() {
    let mut scene = Scene::new().await;
    let context = context_of(&scene);
    let holds = Holds::default();
    let secret = holds.load(&context).await;
    begin(&holds, &revision("1", 60));

    let script = async {
        let unanswered = scene.next_write().await;
        let with_the_hold = unanswered.body.clone();
        holds.retain(|_| false, NOW);
        unanswered.fail(504, "the write may have taken effect");

        let repeated = tokio::select! {
            write = scene.next_write() => write,
            () = holds.await_stored() => panic!("the Secret is taken to be as it was before the write"),
        };
        assert_ne!(repeated.body, with_the_hold);
        scene.complete(repeated);
        holds.await_stored().await;
    };
    tokio::select! {
        never = holds.keep_stored(&context, secret) => match never {},
        () = script => {}
    }
}
