//! The benchmark's members, observed through watches that are independent of the hub.

use std::cell::RefCell;
use std::collections::HashSet;
use std::time::{Duration, Instant};

use futures::future::join_all;
use futures::{StreamExt, stream};
use pennant::api::object::ObjectExt;
use pennant::runtime::client::{ApiRequest, Client, ListQuery, WatcherEvent};
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::workload::{self, KINDS};
use crate::harness::{TestServer, block_on, contains_fields};

pub const PROPAGATION_TIMEOUT: Duration = Duration::from_secs(1800);
const REQUESTS_PER_SERVER: usize = 8;

/// A member index, a watch event from that member, and the time of receipt.
type TimedEvent = (usize, WatcherEvent<Value>, Instant);

pub struct WatchedMembers {
    pub servers: Vec<TestServer>,
    events: RefCell<mpsc::Receiver<TimedEvent>>,
    _watches: JoinSet<()>,
}

impl WatchedMembers {
    pub fn start_servers(count: usize) -> Self {
        let servers: Vec<_> = (1..=count)
            .map(|number| TestServer::start_member(&format!("member{number}")))
            .collect();
        let (sender, receiver) = mpsc::channel(1 << 24);
        let mut watches = JoinSet::new();
        for (index, server) in servers.iter().enumerate() {
            for (_, kind) in KINDS {
                let query = ListQuery {
                    metadata_only: true,
                    ..ListQuery::new(server.wait_for_resource(kind))
                };
                let client = server.client.clone();
                let sender = sender.clone();
                let add_timestamp = move |event| (index, event, Instant::now());
                let watch = async move {
                    client
                        .list_and_watch(
                            &query,
                            |json| query.decode_object(json),
                            sender,
                            add_timestamp,
                        )
                        .await
                };
                block_on(async { _ = watches.spawn(watch) });
            }
        }
        Self {
            servers,
            events: receiver.into(),
            _watches: watches,
        }
    }

    pub fn count_writes(&self) -> u64 {
        self.servers.iter().map(TestServer::count_writes).sum()
    }

    pub fn read_cpu_seconds(&self) -> Option<f64> {
        self.servers
            .iter()
            .map(TestServer::read_server_cpu_seconds)
            .sum()
    }

    /// Returns the time from calling `trigger` until every member has `count` objects with the label.
    pub fn measure_propagation(
        &self,
        (label, value): (&str, &str),
        count: usize,
        trigger: impl FnOnce(),
    ) -> Duration {
        let start_time = Instant::now();
        let mut received_keys = HashSet::new();
        trigger();
        let mut receiver = self.events.borrow_mut();
        loop {
            let next = block_on(async {
                tokio::time::timeout(PROPAGATION_TIMEOUT, receiver.recv()).await
            });
            let (member, event, receive_time) = next
                .ok()
                .flatten()
                .unwrap_or_else(|| panic!("timed out waiting for objects with {label}={value}"));
            let objects = match event {
                WatcherEvent::Applied(object) => vec![object],
                WatcherEvent::Listed(objects) => objects,
                WatcherEvent::Deleted(_) | WatcherEvent::Failed(_) => continue,
            };
            let labeled_objects = objects
                .iter()
                .filter(|object| object.get_label(label) == Some(value));
            received_keys.extend(labeled_objects.map(|object| (member, object.to_key())));
            if received_keys.len() >= count * self.servers.len() {
                return receive_time - start_time;
            }
        }
    }

    /// Asserts that each member has exactly the expected objects for `round`.
    pub fn verify_objects(&self, template_count: usize, round: &str) {
        for (member, server) in self.servers.iter().enumerate() {
            let objects = KINDS
                .iter()
                .flat_map(|(_, kind)| server.list_objects(kind, ""));
            let actual_objects: std::collections::HashMap<_, _> = objects
                .filter(|object| object.get_label(workload::BENCHMARK_LABEL).is_some())
                .map(|object| (object.to_key(), object))
                .collect();
            assert_eq!(
                actual_objects.len(),
                template_count,
                "objects on {}",
                server.name()
            );
            for expected in (0..template_count)
                .map(|index| workload::build_expected_object(index, member, round))
            {
                assert!(
                    contains_fields(&actual_objects[&expected.to_key()], &expected),
                    "{} differs from the expected object on {}",
                    expected.to_key(),
                    server.name()
                );
            }
        }
    }
}

/// Builds server-side apply requests and returns a closure that sends them to all servers
/// concurrently, so that only sending is timed.
pub fn build_apply_closure(batches: Vec<(&TestServer, Vec<Value>)>) -> impl FnOnce() + use<> {
    build_apply_closure_with_client(batches, |server| server.client.clone(), REQUESTS_PER_SERVER)
}

/// Like [`build_apply_closure`], with clients from `connect` and `concurrency` requests per server.
pub fn build_apply_closure_with_client(
    batches: Vec<(&TestServer, Vec<Value>)>,
    connect: fn(&TestServer) -> Client,
    concurrency: usize,
) -> impl FnOnce() + use<> {
    let prepare = |(server, objects): (&TestServer, Vec<Value>)| {
        let build_path = |object: &Value| {
            server.build_object_path(object.kind(), object.namespace(), object.name())
        };
        (
            connect(server),
            objects
                .iter()
                .map(|object| {
                    ApiRequest::apply(build_path(object), object.to_string()).with_force()
                })
                .collect::<Vec<_>>(),
        )
    };
    let batches: Vec<_> = batches.into_iter().map(prepare).collect();
    move || {
        block_on(join_all(batches.into_iter().map(
            async |(client, requests)| {
                stream::iter(requests)
                    .for_each_concurrent(concurrency, async |request| {
                        _ = client.send_request(request).await.unwrap()
                    })
                    .await;
            },
        )));
    }
}
