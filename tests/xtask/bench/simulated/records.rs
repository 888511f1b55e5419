//! The records stream of a simulated agent. It sends each action's intent and outcome until the hub has acknowledged them.

use std::{convert::Infallible, sync::LazyLock};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use shipshape_proto::v1::{
    Ending, Intent, JournalEntry, ObjectRef, Outcome, PolicyKey, Record, RecordsRequest, ResourceChange, record,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::{
    SimulatedAgent,
    inventory::RIGHTSIZING_POLICY,
    state::{Action, Client, Journalled},
};
use crate::bench::{objects, usage};

/// An archive only has to be of a usual size.
static MANIFEST: LazyLock<String> = LazyLock::new(|| objects::pod(0, 0).to_string());

pub async fn run(mut client: Client, agent: &SimulatedAgent) -> Result<Infallible> {
    let (sender, requests) = mpsc::unbounded_channel();
    let mut responses = client.records(UnboundedReceiverStream::new(requests)).await?.into_inner();
    loop {
        let entries = agent.state.lock().journal.iter().flat_map(entries).collect();
        let drained_at = Some(Timestamp::now().into());
        sender.send(RecordsRequest { journal_id: agent.journal_id.clone(), entries, drained_at })?;
        let stored = responses.message().await?.context("ended")?.sequence;
        agent.state.lock().journal.retain(|journalled| journalled.outcome_sequence > stored);
        while agent.state.lock().journal.is_empty() {
            tokio::select! {
                () = agent.wakers.records.notified() => {}
                _ = responses.message() => bail!("ended"),
            }
        }
    }
}

fn entries(journalled: &Journalled) -> [JournalEntry; 2] {
    let at = Some(journalled.at.into());
    let intent_id = journalled.id.to_string();
    let outcome = Outcome { intent_id, at, intended_at: at, ending: Ending::Done.into(), manifest: String::new() };
    let entry = |sequence, record| JournalEntry { sequence, record: Some(Record { record: Some(record) }) };
    [
        entry(journalled.outcome_sequence - 1, record::Record::Intent(Box::new(intent(journalled)))),
        entry(journalled.outcome_sequence, record::Record::Outcome(outcome)),
    ]
}

fn intent(journalled: &Journalled) -> Intent {
    let id = journalled.id.to_string();
    let number = (journalled.outcome_sequence / 2) as usize;
    let object = |kind: &str, namespace, name| {
        Some(ObjectRef { kind: kind.into(), namespace, name, uid: id.clone(), ..ObjectRef::default() })
    };
    let policy =
        |kind: &str, name: &str| Some(PolicyKey { kind: kind.into(), namespace: "default".into(), name: name.into() });
    let common = Intent {
        id: id.clone(),
        at: Some(journalled.at.into()),
        lane: journalled.action.lane().into(),
        policy_revision: 1,
        author: "admin".into(),
        ..Intent::default()
    };
    match journalled.action {
        Action::Deletion => Intent {
            policy: policy("GarbageCollectionPolicy", "policy-0"),
            reason: "1h after creation".into(),
            object: object("ConfigMap", usage::namespace(number), objects::config_map_name(number)),
            labels: [("team".into(), usage::namespace(number))].into(),
            manifest: MANIFEST.clone(),
            ..common
        },
        Action::Resize { workload } => Intent {
            policy: policy("RightsizingPolicy", RIGHTSIZING_POLICY),
            object: object("Pod", usage::namespace(workload), objects::pod_name(workload, workload)),
            workload: usage::workload(workload),
            way: "Resize".into(),
            changes: vec![ResourceChange {
                container: "app".into(),
                field: "requests.cpu".into(),
                before: "600m".into(),
                after: "500m".into(),
            }],
            ..common
        },
    }
}
