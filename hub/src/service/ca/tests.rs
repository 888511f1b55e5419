use std::time::Duration;

use shipshape_proto::v1::{CreateJoinTokenRequest, Hello};
use uuid::Uuid;

use super::*;
use crate::{pki::Authority, service::testing::*};

/// A replica that has just started. Each letter of `holds` stands for the fingerprint of one CA.
fn replica(name: &str, holds: &str) -> CaReplica {
    CaReplica {
        id: Uuid::from_slice(&shipshape_transport::sha256(name.as_bytes())[..16]).unwrap(),
        name: name.into(),
        holds: holds.bytes().map(|letter| vec![letter]).collect(),
        active: 1,
        oldest_trusted: 1,
        trouble: None,
    }
}

/// Has `own` report that it has this CA, and then that it signs with it.
async fn activate(service: &Service, own: CaReplica) {
    let active = service.agree_on_ca(&own).await.unwrap().active;
    assert_eq!(active as usize, own.holds.len());
    service.agree_on_ca(&CaReplica { active, ..own }).await.unwrap();
}

fn trust() -> std::sync::Arc<Trust> {
    Authority::open(tempfile::tempdir().unwrap().path(), None, Duration::ZERO).unwrap().trust()
}

/// Those who have not moved, with a `!` after each that blocks the retirement.
async fn laggards(service: &Service) -> Vec<String> {
    let laggards = service.ca_progress(&trust()).await.unwrap().laggards;
    let mark = |blocks: bool| if blocks { "!" } else { "" };
    laggards.iter().map(|one| format!("{} {}{}", one.kind.as_str(), one.name, mark(one.blocks_retirement))).collect()
}

async fn ca_actions(service: &Service) -> Vec<String> {
    let entries = audit_log(service).await.into_iter().rev().filter(|entry| entry.kind == "CertificateAuthority");
    entries.map(|entry| format!("{} {} {}", entry.actor, entry.action, entry.name)).collect()
}

#[tokio::test]
async fn a_new_ca_signs_only_once_every_live_replica_has_that_very_one() {
    let service = service().await;
    service.join_ca_replicas(&replica("near", "a")).await.unwrap();
    service.join_ca_replicas(&replica("far", "a")).await.unwrap();
    let waiting = service.agree_on_ca(&replica("near", "ab")).await.unwrap();
    assert!(waiting.active == 1 && waiting.is_rotating);
    assert_eq!(laggards(&service).await, ["Replica far!"]);
    assert!(refusal(service.retire_ca(&trust(), true, &admin()).await).message.contains("not in use yet"));

    assert_eq!(service.agree_on_ca(&replica("far", "ax")).await.unwrap().active, 1);
    assert_eq!(service.agree_on_ca(&replica("far", "ab")).await.unwrap().active, 2);
    assert_eq!(service.agree_on_ca(&replica("near", "ab")).await.unwrap().active, 2);
    assert_eq!(ca_actions(&service).await, ["(hub) ca activate 2"]);

    let stage = service.join_ca_replicas(&replica("restored", "a")).await.unwrap();
    assert_eq!(stage.active, 2, "a replica with an older folder does not lead the fleet back");
    assert_eq!(
        service.ca_progress(&trust()).await.unwrap().troubles,
        [
            "replica restored: it lacks CA 2, with which the others sign; copy tls-2.key and tls-2.crt to it from another replica"
        ]
    );
}

#[tokio::test]
async fn a_replica_that_has_left_or_fallen_silent_holds_no_ca_back() {
    let service = service().await;
    for name in ["left", "silent", "near"] {
        service.join_ca_replicas(&replica(name, "a")).await.unwrap();
    }
    service.leave_ca_replicas("left").await.unwrap();
    assert_eq!(service.agree_on_ca(&replica("near", "ab")).await.unwrap().active, 1);
    let silence = "UPDATE ca_replicas SET seen_at = now() - interval '21 s' WHERE name = 'silent'";
    sqlx::query(silence).execute(&service.pool).await.unwrap();
    assert_eq!(service.agree_on_ca(&replica("near", "ab")).await.unwrap().active, 2);
}

#[tokio::test]
async fn a_new_ca_that_is_taken_out_before_it_signs_ends_the_rotation() {
    let service = service().await;
    service.join_ca_replicas(&replica("far", "a")).await.unwrap();
    assert!(service.agree_on_ca(&replica("near", "ab")).await.unwrap().is_rotating);
    assert!(!service.agree_on_ca(&replica("near", "a")).await.unwrap().is_rotating);
}

#[tokio::test]
async fn a_restored_database_is_brought_forward_and_its_old_join_tokens_expire_again() {
    let service = service().await;
    service.join_ca_replicas(&replica("near", "a")).await.unwrap();
    add_cluster(&service, "east", "").await;
    let stage =
        service.agree_on_ca(&CaReplica { active: 2, oldest_trusted: 2, ..replica("near", "ab") }).await.unwrap();
    assert_eq!((stage.active, stage.oldest_trusted, stage.is_rotating), (2, 2, false));
    assert!(refusal(service.enrol(b"east", "uid", b"key").await).message.contains("has expired"));
}

#[tokio::test]
async fn an_unrelated_ca_takes_over_only_when_no_replica_has_the_earlier_one() {
    let service = service().await;
    activate(&service, replica("near", "ab")).await;
    assert_eq!(service.join_ca_replicas(&replica("other", "z")).await.unwrap().origin, b"a");
    service.leave_ca_replicas("near").await.unwrap();
    let stage = service.agree_on_ca(&replica("other", "z")).await.unwrap();
    assert_eq!((stage.origin, stage.active), (b"z".to_vec(), 1));
}

#[tokio::test]
async fn retiring_is_refused_while_it_could_cut_someone_off_and_can_be_repeated() {
    let service = service().await;
    service.join_ca_replicas(&replica("near", "a")).await.unwrap();
    let east = join_cluster(&service, "east", "").await;
    join_cluster(&service, "west", "").await;
    add_cluster(&service, "before", "").await;
    let fleet = CreateJoinTokenRequest { name: "edge".into(), max_clusters: 5, ..Default::default() };
    service.create_fleet_token(&fleet, b"edge", &admin()).await.unwrap();
    for name in ["grpcurl", "idle", "moved", "revoked"] {
        caller_with(&service, new_token(name)).await;
    }
    for name in ["grpcurl", "revoked"] {
        service.note_served_ca(name, b"a").await.unwrap();
    }
    for name in ["moved", "operator@example.com"] {
        service.note_client_ca(name, b"a").await.unwrap();
    }
    service.revoke_token("revoked", &admin()).await.unwrap();
    assert_eq!(laggards(&service).await, [""; 0]);

    activate(&service, replica("near", "ab")).await;
    add_cluster(&service, "during", "").await;
    caller_with(&service, new_token("later")).await;
    open_session(&service, east, Hello { ca_fingerprint: b"b".into(), ..hello() }).await;
    service.note_client_ca("moved", b"b").await.unwrap();
    let person = "Person operator@example.com";
    let expected = ["Cluster west!", "JoinToken before!", "JoinToken edge!", "Token grpcurl!", "Token idle", person];
    assert_eq!(laggards(&service).await, expected);
    let refused = refusal(service.retire_ca(&trust(), false, &admin()).await);
    assert!(refused.message.contains("cluster west, join token before, join token edge, token grpcurl;"), "{refused}");

    service.retire_ca(&trust(), true, &admin()).await.unwrap();
    service.retire_ca(&trust(), false, &admin()).await.unwrap();
    service.agree_on_ca(&CaReplica { active: 2, oldest_trusted: 2, ..replica("near", "ab") }).await.unwrap();
    assert_eq!(ca_actions(&service).await, ["(hub) ca activate 2", "admin ca retire 1"]);
    assert_eq!(laggards(&service).await, ["Cluster west", "Token grpcurl", "Token idle", person]);
    service.note_served_ca("grpcurl", b"b").await.unwrap();
    service.revoke_token("idle", &admin()).await.unwrap();
    assert_eq!(laggards(&service).await, ["Cluster west", person]);
    assert!(refusal(service.enrol(b"before", "uid-1", b"key-1").await).message.contains("has expired"));
    assert!(refusal(service.enrol_in_fleet(b"edge", "", "uid-2", b"key-2").await).message.contains("has expired"));
    service.enrol(b"during", "uid-3", b"key-3").await.unwrap();
}

#[tokio::test]
async fn an_announced_ca_shows_before_any_replica_has_it_and_keeps_out_a_second_one() {
    let service = service().await;
    service.join_ca_replicas(&replica("near", "a")).await.unwrap();
    for _ in 0..2 {
        service.announce_ca(b"x", &admin()).await.unwrap();
    }
    assert!(service.agree_on_ca(&replica("near", "a")).await.unwrap().is_rotating);
    assert_eq!(laggards(&service).await, ["Replica near!"]);
    assert!(refusal(service.retire_ca(&trust(), false, &admin()).await).message.contains("not in use yet"));
    assert!(refusal(service.announce_ca(b"b", &admin()).await).message.contains("CA 2 with the SHA-256 78"));

    service.announce_ca(b"a", &admin()).await.unwrap();
    assert_eq!(service.ca_progress(&trust()).await.unwrap().phase, CaPhase::Settled);
    service.announce_ca(b"b", &admin()).await.unwrap();
    assert_eq!(service.agree_on_ca(&replica("near", "ab")).await.unwrap().announced, None);
    let expected = ["admin ca rotate 2", "admin ca cancel 2", "admin ca rotate 2", "(hub) ca activate 2"];
    assert_eq!(ca_actions(&service).await, expected);
}

#[tokio::test]
async fn replicas_with_different_new_cas_are_each_named_with_their_fingerprint() {
    let service = service().await;
    service.join_ca_replicas(&replica("far", "a")).await.unwrap();
    service.agree_on_ca(&replica("near", "ab")).await.unwrap();
    service.agree_on_ca(&replica("far", "ax")).await.unwrap();
    let status = service.ca_progress(&trust()).await.unwrap().into_message(&trust(), false);
    let details: Vec<_> = status.not_moved.iter().map(|one| format!("{}: {}", one.name, one.detail)).collect();
    assert_eq!(details, ["far: its CA 2 has the SHA-256 78", "near: its CA 2 has the SHA-256 62"]);
    assert_eq!(status.authorities.iter().filter(|ca| ca.state == "Pending").count(), 2);
}

#[tokio::test]
async fn a_cluster_that_cannot_move_by_itself_is_told_what_it_needs() {
    let service = service().await;
    let data_dir = tempfile::tempdir().unwrap();
    let authority = Authority::open(data_dir.path(), None, Duration::ZERO).unwrap();
    let old = authority.fingerprint();
    let new = authority.folder.add(2, None).unwrap();
    authority.folder.mark_retired(2).unwrap();
    let own = CaReplica { holds: vec![old.into(), new.into()], active: 2, oldest_trusted: 2, ..replica("near", "") };
    service.join_ca_replicas(&own).await.unwrap();
    for (name, pinned) in [("away", &old[..]), ("older", b""), ("stray", b"x")] {
        let cluster_id = join_cluster(&service, name, "").await;
        open_session(&service, cluster_id, Hello { ca_fingerprint: pinned.into(), ..hello() }).await;
    }
    let assert_details = async |expected: [&str; 3]| {
        authority.reload();
        let laggards = service.ca_progress(&authority.trust()).await.unwrap().laggards;
        assert_eq!(laggards.len(), expected.len());
        for (laggard, words) in laggards.iter().zip(expected) {
            assert!(laggard.detail.contains(words), "{}: {}", laggard.name, laggard.detail);
        }
    };
    assert_details(["moves when it returns", "too old to follow a rotation; upgrade it", "--rejoin"]).await;
    std::fs::remove_file(authority.folder.key_path(1)).unwrap();
    assert_details([
        "cannot move without tls.key",
        "upgraded, and even then it cannot move without tls.key",
        "--rejoin",
    ])
    .await;
}
