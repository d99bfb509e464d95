//! Computes the observed status of objects whose kind has a Lua status hook. The worker caches
//! their metadata at once, so writes and drift correction never wait for a hook.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::OwnedSemaphorePermit;

use super::MemberContext;
use super::hook_runner::HookRunner;
use super::write::decode_live_object;
use crate::api::object::{GroupKind, ObjectKey};
use crate::propagation::sync::LiveObject;
use crate::runtime::client::{ApiRequest, Client, ServedResource, ignore_not_found};

const MAX_BATCH_SIZE: usize = 64;
/// A batch ends after this time, and the next namespace or member gets the thread.
const BATCH_TIME_SLICE: Duration = Duration::from_millis(20);
const READ_RETRY_INTERVAL: Duration = Duration::from_secs(3);

/// The object that a status hook receives.
pub(crate) enum HookInput {
    Retained {
        json: Box<[u8]>,
        _reservation: Option<OwnedSemaphorePermit>,
    },
    /// The backlog exceeds its memory limit, so the object is read again before its hook runs.
    Discarded,
}

impl HookInput {
    pub(crate) fn new(json: &str, runner: &HookRunner) -> Self {
        match runner.reserve_input_bytes(json.len()) {
            Some(reservation) => Self::Retained {
                json: json.as_bytes().into(),
                _reservation: Some(reservation),
            },
            None => Self::Discarded,
        }
    }
}

/// A kind and a namespace.
type LaneKey = (GroupKind, String);

/// The objects that wait for one kind's hook in one namespace. It exists while a batch is running.
struct Lane {
    client: Client,
    resource: Arc<ServedResource>,
    /// The keys of `inputs`.
    order: VecDeque<ObjectKey>,
    /// The latest version of each object.
    inputs: HashMap<ObjectKey, HookInput>,
}

struct CompletedBatch {
    lane_key: LaneKey,
    observed_objects: Vec<LiveObject>,
    remaining_inputs: VecDeque<(ObjectKey, HookInput)>,
}

pub(crate) struct StatusHookQueue {
    context: Arc<MemberContext>,
    lanes: HashMap<LaneKey, Lane>,
    batches: FuturesUnordered<BoxFuture<'static, CompletedBatch>>,
}

impl StatusHookQueue {
    pub(crate) fn new(context: Arc<MemberContext>) -> Self {
        Self {
            context,
            lanes: HashMap::default(),
            batches: FuturesUnordered::new(),
        }
    }

    /// Queues the object `key`, or replaces its queued input.
    pub(crate) fn push_input(
        &mut self,
        key: ObjectKey,
        input: HookInput,
        client: &Client,
        resource: &Arc<ServedResource>,
    ) {
        let lane_key = (key.group_kind().clone(), key.namespace().to_owned());
        let is_running = self.lanes.contains_key(&lane_key);
        let lane = self.lanes.entry(lane_key.clone()).or_insert_with(|| Lane {
            client: client.clone(),
            resource: resource.clone(),
            order: VecDeque::new(),
            inputs: HashMap::default(),
        });
        lane.resource.clone_from(resource);
        if lane.inputs.insert(key.clone(), input).is_none() {
            lane.order.push_back(key);
        }
        if !is_running {
            self.start_batch(lane_key);
        }
    }

    /// Waits for the next objects with an observed status; `None` if nothing is queued. Cancel-safe.
    pub(crate) async fn wait_for_statuses(&mut self) -> Option<Vec<LiveObject>> {
        let batch = self.batches.next().await?;
        if let Some(lane) = self.lanes.get_mut(&batch.lane_key) {
            for (key, input) in batch.remaining_inputs.into_iter().rev() {
                if !lane.inputs.contains_key(&key) {
                    lane.inputs.insert(key.clone(), input);
                    lane.order.push_front(key);
                }
            }
        }
        self.start_batch(batch.lane_key);
        Some(batch.observed_objects)
    }

    fn start_batch(&mut self, lane_key: LaneKey) {
        let Some(lane) = self.lanes.get_mut(&lane_key) else {
            return;
        };
        let inputs: VecDeque<_> = std::iter::from_fn(|| {
            let key = lane.order.pop_front()?;
            lane.inputs.remove_entry(&key)
        })
        .take(MAX_BATCH_SIZE)
        .collect();
        if inputs.is_empty() {
            self.lanes.remove(&lane_key);
            return;
        }
        let batch = CompletedBatch {
            lane_key,
            observed_objects: Vec::new(),
            remaining_inputs: inputs,
        };
        let context = self.context.clone();
        self.batches
            .push(run_batch(context, lane.client.clone(), lane.resource.clone(), batch).boxed());
    }
}

async fn run_batch(
    context: Arc<MemberContext>,
    client: Client,
    resource: Arc<ServedResource>,
    mut batch: CompletedBatch,
) -> CompletedBatch {
    let Some((key, input)) = batch.remaining_inputs.front_mut() else {
        return batch;
    };
    let key = key.clone();
    if let HookInput::Discarded = input {
        let request = ApiRequest::get(resource.build_object_path(key.namespace(), key.name()));
        let result = ignore_not_found(client.send_request(request).await);
        match result.map(|response| response.map(|json| Box::from(&*json))) {
            Ok(Some(json)) => {
                *input = HookInput::Retained {
                    json,
                    _reservation: None,
                }
            }
            Ok(None) => {
                batch.remaining_inputs.pop_front();
                return batch;
            }
            Err(_) => {
                tokio::time::sleep(READ_RETRY_INTERVAL).await;
                batch.remaining_inputs.rotate_left(1);
                return batch;
            }
        }
    }
    let interpreters = context.interpreters.borrow().clone();
    let observe_statuses = move || {
        let started_at = Instant::now();
        while let Some((_, HookInput::Retained { json, .. })) = batch.remaining_inputs.front() {
            batch.observed_objects.extend(decode_live_object(
                json,
                &resource.api_version,
                &resource.kind,
                Some(&interpreters),
            ));
            batch.remaining_inputs.pop_front();
            if started_at.elapsed() >= BATCH_TIME_SLICE {
                break;
            }
        }
        batch
    };
    context.hook_runner.run_hooks(&key, observe_statuses).await
}
