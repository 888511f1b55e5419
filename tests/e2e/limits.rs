//! What is too large or too much is refused by itself, and the rest goes on.

mod input;

use std::process::Stdio;

use anyhow::Result;
use serde_json::json;
use shipshape_lab::{Cluster, Gate, Hub, samples::CONFIG_MAPS, until};
use shipshape_proto::v1::{
    agent_service_client::AgentServiceClient, client_service_client::ClientServiceClient, record::Record as Kind, *,
};
use shipshape_transport::{ClientConfig, JoinToken, LARGEST_MESSAGE, endpoint};
use tonic::{Code, Request, codegen::tokio_stream, transport::Identity};

use crate::{fixtures::*, promises::*};

#[test]
fn a_call_too_many_is_refused_at_once_and_a_halt_still_gets_through() -> Result<()> {
    let cluster = Cluster::start("east")?;
    let hub = Hub::start_with(|hub| {
        hub.args(["--max-calls", "1"]);
    })?;
    let gate = Gate::start(&cluster, |call| call.ends_with("/configmaps/slow"))?;
    let _agent = hub.join(&cluster, &gate.agent_flags())?;
    let mut slow = hub.client("explain cm/slow --cluster east").stderr(Stdio::null()).spawn()?;
    let held = gate.next()?;
    assert_fails(hub.run("get clusters"), "the hub is at its limit of 1 such calls at once");
    assert!(hub.run("halt")?.contains("halted  yes"));
    drop(held);
    slow.wait()?;
    hub.run("get clusters").map(drop)
}

#[test]
fn a_huge_object_and_huge_policies_among_ordinary_ones_hold_nothing_up() -> Result<()> {
    let cluster = Cluster::start("east")?;
    let hub = Hub::start()?;
    let _agent = hub.join(&cluster, "")?;
    // Each error would quote its field's name, and together they would be beyond any message.
    for number in 0..20 {
        let long_field = format!("spec.{}", "x".repeat(900_000));
        cluster.create(GC_POLICIES, &gc(&format!("wordy-{number}")).with(&long_field, 1))?;
    }
    cluster.create(
        CONFIG_MAPS,
        &json!({"metadata": {"name": "old-1-huge", "labels": temp()}, "data": {"a": "<".repeat(1_000_000)}}),
    )?;
    create_backlog_and_bystander(&cluster, 5)?;
    hub.apply(&gc("maps").to_string())?;
    await_all_on_record(&hub, &cluster)?;
    await_listed(&hub, "local", "wordy-19", "Error", "spec.xxx")?;
    hub.run("restore --policy maps --name old-1-huge").map(drop)
}

#[test]
fn an_oversized_message_ends_only_its_own_call_an_unreadable_entry_is_a_gap_and_a_removed_cluster_is_cut_off_in_mid_stream()
-> Result<()> {
    let hub = Hub::start()?;
    let runtime = tokio::runtime::Runtime::new()?;
    let _entered = runtime.enter();
    let admin = ClientConfig::read(&hub.admin_config())?;
    let join_token = hub.run("cluster add east")?;
    let ca = join_token.parse::<JoinToken>()?.ca_fingerprint;
    let anonymous = endpoint(&admin.server, ca, None)?.connect_lazy();

    let mut apply = Request::new(ApplyRequest { documents: vec!["x".repeat(5 << 20)], ..Default::default() });
    apply.metadata_mut().insert("authorization", format!("Bearer {}", admin.token).parse()?);
    let refusal = runtime.block_on(ClientServiceClient::new(anonymous.clone()).apply(apply)).unwrap_err();
    assert_eq!(refusal.code(), Code::ResourceExhausted);
    assert_eq!(refusal.message(), "the request is larger than the limit of 4194304 bytes");

    let key = rcgen::KeyPair::generate()?;
    let csr_pem = rcgen::CertificateParams::default().serialize_request(&key)?.pem()?;
    let enrol = |csr_pem| {
        let request =
            EnrolRequest { join_token: join_token.clone(), csr_pem, cluster_uid: "uid".into(), ..Default::default() };
        runtime.block_on(AgentServiceClient::new(anonymous.clone()).enrol(request))
    };
    assert_eq!(enrol("x".repeat(100_000)).unwrap_err().code(), Code::ResourceExhausted);
    let identity = Identity::from_pem(enrol(csr_pem)?.into_inner().certificate_pem, key.serialize_pem());
    let agent = AgentServiceClient::new(endpoint(&admin.server, ca, Some(identity))?.connect_lazy());

    let journal_id = uuid::Uuid::new_v4().to_string();
    // This opens a stream of records, and returns a function that sends one entry and reads the acknowledgement.
    let open_stream = || {
        let (send, requests) = tokio::sync::mpsc::channel(1);
        let requests = tokio_stream::wrappers::ReceiverStream::new(requests);
        let mut answers = runtime.block_on(agent.clone().records(requests))?.into_inner();
        let journal_id = &journal_id;
        let runtime = &runtime;
        anyhow::Ok(move |sequence: u64, manifest_bytes: usize| {
            let intent = Intent {
                id: uuid::Uuid::new_v4().to_string(),
                at: Some((jiff::Timestamp::now() - jiff::SignedDuration::from_mins(5)).into()),
                lane: Lane::Deletions.into(),
                policy: Some(PolicyKey::default()),
                object: Some(ObjectRef { name: sequence.to_string(), uid: sequence.to_string(), ..Default::default() }),
                manifest: "x".repeat(manifest_bytes),
                ..Default::default()
            };
            let record = Record { record: Some(Kind::Intent(Box::new(intent))) };
            let entries = vec![JournalEntry { sequence, record: Some(record) }];
            send.blocking_send(RecordsRequest { journal_id: journal_id.clone(), entries, drained_at: None })?;
            anyhow::Ok(runtime.block_on(answers.message())?.map(|answer| answer.sequence))
        })
    };
    let mut good = open_stream()?;
    let mut bad = open_stream()?;
    assert_eq!(good(1, 10)?, Some(1));
    assert_fails(bad(2, LARGEST_MESSAGE), "bytes, and the limit is 16777216");
    assert_eq!(good(2, 10)?, Some(2));
    // The agent could not decode one entry, and another lacks its fields. The batch comes twice.
    let unreadable = [None, Some(Record { record: Some(Kind::Intent(Box::default())) })];
    let entries = (3..).zip(unreadable).map(|(sequence, record)| JournalEntry { sequence, record }).collect();
    let batch = RecordsRequest { journal_id: journal_id.clone(), entries, drained_at: None };
    let mut answers = runtime.block_on(agent.clone().records(tokio_stream::iter([batch.clone(), batch])))?.into_inner();
    for _ in 0..2 {
        assert_eq!(runtime.block_on(answers.message())?.map(|answer| answer.sequence), Some(4));
    }
    let gaps = hub.get("clusters")?[0]["gaps"].take();
    assert_eq!(gaps.as_array().map(Vec::len), Some(1), "{gaps}");
    assert_eq!(gaps[0]["missingEntries"], 2, "{gaps}");
    assert_eq!(gaps[0]["cause"], "the agent's journal had entries that cannot be read");

    hub.run("cluster remove east")?;
    assert_fails(good(5, 10), "the hub has no cluster east");
    until("the good ones are on record", ["1", "2"], || Ok(sorted_column(&hub.get("deletions")?, "name")))
}

#[test]
fn watches_do_not_use_up_the_streams_that_an_api_server_allows() -> Result<()> {
    let cluster = Cluster::start_with("east", "--http2-max-streams-per-connection 4")?;
    let hub = Hub::start()?;
    let _agent = hub.join(&cluster, "")?;
    create_backlog_and_bystander(&cluster, 30)?;
    hub.apply(&gc("maps").to_string())?;
    await_all_on_record(&hub, &cluster).map(drop)
}
