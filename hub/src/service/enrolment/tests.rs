use rcgen::{CertificateParams, DnType, KeyPair};
use shipshape_proto::v1::AddClusterRequest;

use crate::{
    pki::Peer,
    service::{Service, testing::*},
};

/// An agent with a new key, and a certificate for this cluster.
pub fn peer(cluster: &str) -> Peer {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, cluster);
    let certificate = params.self_signed(&KeyPair::generate().unwrap()).unwrap();
    Peer::read(certificate.der()).unwrap()
}

async fn invite_again(service: &Service, name: &str, token_hash: &[u8]) {
    let request = AddClusterRequest { name: name.into(), rejoin: true, ..Default::default() };
    service.add_cluster(&request, token_hash, &admin()).await.unwrap();
}

#[tokio::test]
async fn a_join_token_serves_one_key_until_it_expires() {
    let service = service().await;
    add_cluster(&service, "east", "").await;
    assert_refused(service.enrol(b"other", "uid", b"key").await, "does not know this join token");
    assert_eq!(service.enrol(b"east", "uid", b"key").await.unwrap(), "east");
    assert_eq!(service.enrol(b"east", "uid", b"key").await.unwrap(), "east");
    assert_refused(service.enrol(b"east", "uid", b"other key").await, "has been used");
    execute(&service, "UPDATE join_tokens SET expires_at = now() - interval '1 second'").await;
    assert_refused(service.enrol(b"east", "uid", b"key").await, "has expired");
}

#[tokio::test]
async fn a_name_has_one_cluster_and_a_cluster_has_one_name() {
    let service = service().await;
    join_cluster(&service, "east", "").await;
    invite_again(&service, "east", b"again").await;
    assert_refused(service.enrol(b"again", "uid-other", b"key").await, "belongs to another cluster");
    add_cluster(&service, "west", "").await;
    assert_refused(service.enrol(b"west", "uid-east", b"key").await, "has already enrolled as east");
}

#[tokio::test]
async fn enrolling_again_revokes_the_earlier_key() {
    let service = service().await;
    let east = add_cluster(&service, "east", "").await;
    let old = peer("east");
    let new = peer("east");
    service.enrol(b"east", "uid", &old.key).await.unwrap();
    invite_again(&service, "east", b"again").await;
    service.enrol(b"again", "uid", &new.key).await.unwrap();

    assert_eq!(service.enrolled(&new).await.unwrap().uid, "uid");
    let newest = service.newest_advice(&new).await.unwrap();
    assert_eq!(newest.cluster_id, east);
    assert_eq!(newest.serial, 0);
    assert_refused(service.enrolled(&old).await, "with this agent's key");
    assert_refused(service.newest_advice(&old).await, "with this agent's key");
    assert_refused(service.recognise(&old, "uid").await, "with this agent's key");
    assert!(!service.was_removed(&old, "uid").await.unwrap());
    let found = service.find_enrolled(&[(&old).into(), (&new).into()]).await.unwrap();
    assert_eq!(Vec::from_iter(found.into_iter().map(|cluster| Some(cluster?.id))), [None, Some(east)]);
}

#[tokio::test]
async fn a_removed_cluster_cannot_return_with_its_certificate() {
    let service = service().await;
    add_cluster(&service, "east", "").await;
    let agent = peer("east");
    service.enrol(b"east", "uid", &agent.key).await.unwrap();
    service.remove_cluster("east", &admin()).await.unwrap();
    assert!(service.was_removed(&agent, "uid").await.unwrap());
    assert_refused(service.recognise(&agent, "uid").await, "with this agent's key");
}

#[tokio::test]
async fn a_cluster_from_a_lost_database_is_registered_and_needs_adoption() {
    let service = service().await;
    let agent = peer("east");
    let cluster = service.recognise(&agent, "uid").await.unwrap();
    assert_eq!(service.recognise(&agent, "uid").await.unwrap().id, cluster.id);
    assert!(open_session(&service, cluster.id, hello()).await.needs_adoption);
    assert_eq!(audit_log(&service).await[0].action, "cluster return");
}
