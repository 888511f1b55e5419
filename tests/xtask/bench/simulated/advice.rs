//! The advice stream of a simulated agent. It sends its whole inventory and then each change, and takes pushed advice.

use std::{
    convert::Infallible,
    mem,
    ops::Range,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use shipshape_proto::v1::{AdviceRequest, AdviceResponse, Described, Roster};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

use super::{
    SimulatedAgent, inventory,
    state::{Client, State},
};

/// With no news, an agent still asks this often, to know that its advice is current.
const ASK_EVERY: Duration = Duration::from_secs(30);
/// This many make a request of about a mebibyte.
const WORKLOADS_IN_A_REQUEST: usize = 1500;

pub async fn run(mut client: Client, agent: &SimulatedAgent) -> Result<Infallible> {
    let (sender, requests) = mpsc::unbounded_channel();
    let responses = client.advice(UnboundedReceiverStream::new(requests)).await?.into_inner();
    let mut stream = AdviceStream { agent, sender, responses, last_serial: 0 };

    agent.state.lock().changed_workloads.clear();
    let workloads = agent.workloads();
    for first in workloads.clone().step_by(WORKLOADS_IN_A_REQUEST) {
        let mut request = if first == workloads.start { roster(workloads.clone()) } else { AdviceRequest::default() };
        let numbers = first..workloads.end.min(first + WORKLOADS_IN_A_REQUEST);
        request.workloads = describe(numbers, &agent.state.lock());
        stream.exchange(request).await?;
    }
    agent.state.lock().inventory_sent_at = Some(Instant::now());

    loop {
        let next_request = tokio::time::timeout(ASK_EVERY, agent.wakers.advice.notified());
        tokio::select! {
            ended = stream.take_pushes() => return ended,
            _ = next_request => {}
        }
        let changed = mem::take(&mut agent.state.lock().changed_workloads);
        let workloads = describe(changed.into_iter(), &agent.state.lock());
        stream.exchange(AdviceRequest { workloads, ..AdviceRequest::default() }).await?;
    }
}

struct AdviceStream<'a> {
    agent: &'a SimulatedAgent,
    sender: mpsc::UnboundedSender<AdviceRequest>,
    responses: Streaming<AdviceResponse>,
    last_serial: i64,
}

impl AdviceStream<'_> {
    /// Sends `request`, and then empty requests until the hub has no more advice.
    async fn exchange(&mut self, mut request: AdviceRequest) -> Result<()> {
        loop {
            self.sender.send(AdviceRequest { after: self.last_serial, wants_pushes: true, ..request })?;
            let mut response = self.receive().await?;
            while response.is_pushed {
                response = self.receive().await?;
            }
            if !response.has_more {
                return Ok(());
            }
            request = AdviceRequest::default();
        }
    }

    async fn take_pushes(&mut self) -> Result<Infallible> {
        loop {
            self.receive().await?;
        }
    }

    async fn receive(&mut self) -> Result<AdviceResponse> {
        let response = self.responses.message().await?.context("ended")?;
        self.last_serial = response.serial;
        self.agent.sampler.lock().note_advice(&response.advice);
        Ok(response)
    }
}

fn describe(numbers: impl Iterator<Item = usize>, state: &State) -> Vec<Described> {
    let describe_one = |number| {
        if number < state.first_workload {
            inventory::workload_name(number)
        } else {
            inventory::workload(number, state.resized.contains(&number))
        }
    };
    numbers.map(describe_one).collect()
}

/// A stream's first request has the nodes, and the names of everything.
fn roster(workloads: Range<usize>) -> AdviceRequest {
    let nodes = inventory::nodes(workloads.len());
    let node_names = nodes.iter().map(|node| Described { name: node.name.clone(), ..Described::default() }).collect();
    let roster = Roster { workloads: workloads.map(inventory::workload_name).collect(), nodes: node_names };
    AdviceRequest { roster: Some(roster), nodes, ..AdviceRequest::default() }
}
