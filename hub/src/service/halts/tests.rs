use futures::FutureExt;
use shipshape_proto::v1::Query;

use crate::service::{Confirmation, Service, Share, testing::*};

async fn halt(service: &Service, clusters: &str) {
    service.halt(&selector(clusters), &admin()).await.unwrap();
}

async fn resume(service: &Service, clusters: &str) {
    service.resume(&selector(clusters), &admin()).await.unwrap();
}

async fn halted(service: &Service) -> Vec<String> {
    let page = page(service, Query { state: "Halted".into(), ..Query::default() }).await;
    service.clusters(&page).await.unwrap().items.into_iter().map(|cluster| cluster.name).collect()
}

#[tokio::test]
async fn a_selector_that_selects_nothing_is_refused_unless_it_is_for_the_whole_fleet() {
    let service = service().await;
    assert_refused(service.halt(&selector("env=prdo"), &admin()).await, "selects no cluster");
    halt(&service, "*").await;
    add_cluster(&service, "east", "").await;
    assert_eq!(halted(&service).await, ["east"]);
    assert_refused(service.halt(&selector("east"), &admin()).await, "write `name=east`");
}

#[tokio::test]
async fn new_labels_can_bring_a_cluster_under_a_halt_and_cannot_lift_one() {
    let service = service().await;
    add_cluster(&service, "east", "env=prod").await;
    add_cluster(&service, "west", "env=dev").await;
    halt(&service, "env=prod").await;
    service.label_cluster("east", &labels("env=dev"), &[], false, &admin()).await.unwrap();
    service.label_cluster("west", &labels("env=prod"), &[], false, &admin()).await.unwrap();
    assert_eq!(halted(&service).await, ["east", "west"]);
}

#[tokio::test]
async fn a_halt_catches_new_clusters_until_all_of_its_clusters_are_resumed() {
    let service = service().await;
    add_cluster(&service, "east", "env=prod,ring=1").await;
    add_cluster(&service, "west", "env=prod,ring=2").await;
    halt(&service, "env=prod").await;
    resume(&service, "ring=1").await;
    add_cluster(&service, "north", "env=prod,ring=2").await;
    assert_eq!(halted(&service).await, ["north", "west"]);

    resume(&service, "ring=2").await;
    add_cluster(&service, "south", "env=prod").await;
    assert!(halted(&service).await.is_empty());
}

#[tokio::test]
async fn a_confined_token_cannot_end_a_halt_that_is_wider_than_its_scope() {
    let service = service().await;
    add_cluster(&service, "dev", "env=dev").await;
    halt(&service, "*").await;
    let caller = confined(&service, "env=dev").await;
    service.resume(&selector("*"), &caller).await.unwrap();
    add_cluster(&service, "east", "env=prod").await;
    assert_eq!(halted(&service).await, ["east"]);
}

#[tokio::test]
async fn only_the_serial_of_the_last_order_confirms_it() {
    let service = service().await;
    let east = join_cluster(&service, "east", "").await;
    halt(&service, "*").await;
    resume(&service, "*").await;
    halt(&service, "*").await;
    service.note_halts_confirmed(&[Confirmation { cluster_id: east, serial: 1 }]).await.unwrap();
    assert_eq!(service.census().await.unwrap().unconfirmed_halts, 1);

    service.note_halts_confirmed(&[Confirmation { cluster_id: east, serial: 3 }]).await.unwrap();
    let _listener = service.listen(REPLICA).await.unwrap();
    let states = service.halt(&selector("*"), &admin()).await.unwrap();
    assert!(states[0].halted && states[0].confirmed && states[0].connected);
}

#[tokio::test]
async fn a_halt_does_not_wait_for_a_relabelling_and_holds_under_both_the_old_labels_and_the_new() {
    let service = service().await;
    add_cluster(&service, "east", "env=prod").await;
    add_cluster(&service, "west", "env=dev").await;
    add_cluster(&service, "south", "env=dev").await;
    let mut change = service.begin_change().await.unwrap();
    for (name, new_labels) in [("east", "env=dev"), ("west", "env=prod"), ("north", "env=prod"), ("south", "env=qa")] {
        change.set_labels(name, &labels(new_labels)).await.unwrap();
    }

    halt(&service, "env=prod").await;
    assert_eq!(halted(&service).await, ["east"]);

    change.commit().await.unwrap();
    assert_eq!(halted(&service).await, ["east", "north", "west"]);
    assert_eq!(service.selected(&selector("env=prod")).await.unwrap(), ["north", "west"]);
}

#[tokio::test]
async fn a_halt_gets_a_connection_however_much_other_work_waits() {
    let service = service().await;
    add_cluster(&service, "east", "").await;
    let _uploads = service.exhaust(Share::Uploads).await;
    let _control = service.exhaust(Share::Control).await;
    let change = service.begin_change().await.unwrap();
    let waiting_changes = futures::future::join_all((0..20).map(|_| service.begin_change().map(Result::unwrap)));

    tokio::select! {
        biased;
        _ = waiting_changes => panic!("two changes hold the fleet's lock"),
        () = halt(&service, "*") => {}
    }

    change.commit().await.unwrap();
    assert_eq!(halted(&service).await, ["east"]);
}
