use std::time::Duration;

use shipshape_core::permits::{Ask, Lane};
use shipshape_proto::v1::{Cluster, Hello, Query};
use uuid::Uuid;

use crate::{
    db,
    service::{ClusterOrders, ClusterState, NewSession, Service, SessionId, testing::*},
};

async fn cluster(service: &Service, name: &str) -> Cluster {
    let page = page(service, Query { name: name.into(), ..Query::default() }).await;
    service.clusters(&page).await.unwrap().items.remove(0)
}

async fn close(service: &Service, orders: &ClusterOrders) {
    service.close_sessions(&[SessionId { cluster_id: orders.cluster_id, id: orders.session_id }]).await.unwrap();
}

async fn gets_a_permit(service: &Service, cluster_id: i32) -> bool {
    accept(service, cluster_id).await;
    let ask = Ask { count: 1, min_width: Duration::from_millis(10), lead: Duration::ZERO };
    !service.grant(cluster_id, Lane::Deletions, ask).await.unwrap().grant.offsets.is_empty()
}

#[tokio::test]
async fn a_newer_session_replaces_an_older_one_which_cannot_close_it() {
    let service = service().await;
    let east = join_cluster(&service, "east", "").await;
    let older = open_session(&service, east, hello()).await;
    let newer = open_session(&service, east, hello()).await;
    close(&service, &older).await;
    assert_eq!(service.orders_for_replica(REPLICA).await.unwrap(), std::slice::from_ref(&newer));
    assert_eq!(service.orders_for_replica(REPLICA + 1).await.unwrap(), []);
    close(&service, &newer).await;
    assert_eq!(service.orders_for_replica(REPLICA).await.unwrap(), []);
}

#[tokio::test]
async fn a_cluster_that_is_restored_to_an_old_generation_needs_no_adoption() {
    let service = service().await;
    let east = join_cluster(&service, "east", "").await;
    let old = newest_generation(&service, east).await;
    apply(&service, &cleanup_policy("maps", 60), "*").await;
    accept(&service, east).await;
    assert!(!open_session(&service, east, Hello { accepted: Some(old), ..hello() }).await.needs_adoption);
}

#[tokio::test]
async fn a_halt_from_another_database_is_taken_over_once() {
    let service = service().await;
    let east = join_cluster(&service, "east", "").await;
    let hello = Hello { halt_id: "elsewhere".into(), ..hello() };
    assert_eq!(open_session(&service, east, hello.clone()).await.halt_order().halt_id, "elsewhere");
    service.resume(&selector("*"), &admin()).await.unwrap();
    assert_eq!(open_session(&service, east, hello).await.halt_order().halt_id, "");
}

#[tokio::test]
async fn a_replica_notes_contact_only_with_its_own_clusters() {
    let service = service().await;
    join_cluster(&service, "east", "").await;
    execute(&service, "UPDATE clusters SET last_contact = NULL").await;
    let page = first_page(&service, &admin()).await;
    service.note_contact(REPLICA + 1).await.unwrap();
    assert!(service.clusters(&page).await.unwrap().items[0].last_contact_at.is_none());
    service.note_contact(REPLICA).await.unwrap();
    assert!(service.clusters(&page).await.unwrap().items[0].last_contact_at.is_some());
}

#[tokio::test]
async fn a_listener_hears_of_a_change_that_comes_before_a_ping() {
    let service = service().await;
    let mut listener = service.listen(REPLICA).await.unwrap();
    let east = add_cluster(&service, "east", "").await;
    listener.ping().await.unwrap();
    let changes = listener.changed().await.unwrap();
    assert_eq!(changes.orders, [east].into());
    assert!(!changes.has_unnamed_orders);
}

#[tokio::test]
async fn an_outdated_agent_is_halted_and_audited_once_however_often_it_connects() {
    let service = service().await;
    let east = join_cluster(&service, "east", "").await;
    let first = open_session(&service, east, outdated_hello()).await.halt_order();
    assert_ne!(first.halt_id, "");
    assert!(!gets_a_permit(&service, east).await);

    // The agent may or may not have stored the halt before it reconnects.
    for halt_id in [String::new(), first.halt_id.clone()] {
        let again = open_session(&service, east, Hello { halt_id, ..outdated_hello() }).await.halt_order();
        assert_eq!(again.serial, first.serial);
        assert_eq!(again.halt_id, first.halt_id);
    }
    let halts: Vec<_> = audit_log(&service).await.into_iter().filter(|entry| entry.action == "halt").collect();
    assert_eq!(halts.len(), 1);
    assert_eq!(halts[0].actor, "(hub)");
    assert_eq!(halts[0].cluster, "east");
    assert!(halts[0].detail.contains("protocol version 0"));
}

#[tokio::test]
async fn an_outdated_agent_is_shown_as_needing_an_upgrade_while_it_is_connected() {
    let service = service().await;
    let _listener = service.listen(REPLICA).await.unwrap();
    let east = join_cluster(&service, "east", "").await;
    let orders = open_session(&service, east, outdated_hello()).await;

    assert_eq!(cluster(&service, "east").await.state, "NeedsUpgrade");
    assert_eq!(service.census().await.unwrap().clusters_in(ClusterState::NeedsUpgrade), 1);
    let overview = service.overview(0, &admin()).await.unwrap();
    assert!(overview.concerns.iter().any(|concern| concern.kind == "NeedsUpgrade"));

    close(&service, &orders).await;
    assert_eq!(cluster(&service, "east").await.state, "Disconnected");
}

#[tokio::test]
async fn an_outdated_agent_is_asked_nothing() {
    let service = service().await;
    let _listener = service.listen(REPLICA).await.unwrap();
    let east = join_cluster(&service, "east", "").await;
    open_session(&service, east, outdated_hello()).await;

    let question = shipshape_proto::v1::question::Subject::Explain(Default::default());
    let answers = service.ask(vec![("east".into(), question)]).await.unwrap();
    assert_eq!(answers[0].as_ref().unwrap_err().to_string(), "its agent needs an upgrade");
    assert_eq!(service.take_questions(east).await.unwrap(), []);
}

#[tokio::test]
async fn a_rollout_counts_an_outdated_agent_as_away() {
    let service = service().await;
    let _listener = service.listen(REPLICA).await.unwrap();
    let east = join_cluster(&service, "east", "ring=canary").await;
    apply(&service, &staged_policy("maps", 60), "*").await;
    let policy_id = service.open_rollouts().await.unwrap()[0];
    let reports = || db::rollouts::cluster_reports(&service.pool, policy_id, Uuid::nil());
    assert!(reports().await.unwrap()[0].is_present);
    open_session(&service, east, outdated_hello()).await;
    assert!(!reports().await.unwrap()[0].is_present);
}

#[tokio::test]
async fn a_resume_leaves_only_the_outdated_cluster_halted() {
    let service = service().await;
    let east = join_cluster(&service, "east", "").await;
    join_cluster(&service, "west", "").await;
    service.halt(&selector("*"), &admin()).await.unwrap();
    open_session(&service, east, outdated_hello()).await;

    let states = service.resume(&selector("*"), &admin()).await.unwrap();
    let state_of = |name| states.iter().find(|state| state.cluster == name).unwrap();
    assert!(state_of("east").halted);
    assert!(!state_of("west").halted && !state_of("west").confirmed);
    assert!(cluster(&service, "east").await.halted);
    assert!(!cluster(&service, "west").await.halted);
    add_cluster(&service, "north", "").await;
    assert!(!cluster(&service, "north").await.halted, "the halt of the whole fleet has ended");
}

#[tokio::test]
async fn an_upgraded_agent_stays_halted_until_it_is_resumed() {
    let service = service().await;
    let east = join_cluster(&service, "east", "").await;
    let halt_id = open_session(&service, east, outdated_hello()).await.halt_id;
    assert!(service.resume(&selector("*"), &admin()).await.unwrap()[0].halted);

    let upgraded = open_session(&service, east, Hello { halt_id: halt_id.clone(), ..hello() }).await;
    assert_eq!(upgraded.halt_id, halt_id);
    assert!(!gets_a_permit(&service, east).await);

    assert!(!service.resume(&selector("*"), &admin()).await.unwrap()[0].halted);
    assert!(gets_a_permit(&service, east).await);
}

#[tokio::test]
async fn a_change_to_more_clusters_than_a_notification_can_name_is_a_change_to_all() {
    let service = service().await;
    let mut listener = service.listen(REPLICA).await.unwrap();
    db::sessions::wake_replicas_for(&service.pool, &[i32::MAX; 700]).await.unwrap();
    assert_eq!(listener.changed().await.unwrap().orders, [i32::MAX].into());
    db::sessions::wake_replicas_for(&service.pool, &[i32::MAX; 701]).await.unwrap();
    assert!(listener.changed().await.unwrap().has_unnamed_orders);
}

#[tokio::test]
async fn sessions_that_open_together_get_their_own_orders_and_the_unusual_ones_are_left() {
    let service = service().await;
    let mut ids = vec![];
    for name in ["plain", "halted", "foreign", "outdated", "lapsed"] {
        ids.push(join_cluster(&service, name, "").await);
    }
    execute(&service, "UPDATE clusters SET last_contact = now() - interval '2 hours' WHERE name = 'lapsed'").await;
    let in_step = Hello { accepted: Some(newest_generation(&service, ids[0]).await), ..hello() };
    let halted = Hello { halt_id: "elsewhere".into(), ..hello() };
    let hellos = [in_step, halted, foreign_hello(), outdated_hello(), hello(), hello()];
    let greetings = hellos.iter().zip(ids.iter().cycle());
    let sessions = Vec::from_iter(greetings.map(|(hello, id)| NewSession::greeted_by(hello, *id, Uuid::new_v4())));

    let orders = service.open_routine_sessions(REPLICA, &Vec::from_iter(&sessions)).await.unwrap();

    let [Some(plain), Some(halted), Some(foreign), None, None, None] = &orders[..] else { panic!("{orders:?}") };
    assert_eq!(plain.session_id, sessions[0].id);
    assert!(plain.halt_id.is_empty() && !plain.needs_adoption);
    assert_eq!(halted.halt_id, "elsewhere");
    assert!(foreign.needs_adoption);
}
