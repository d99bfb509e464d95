//! The HTTP/2 connections to one server, and the choice among them.
//!
//! One connection normally carries everything. Uploads get another, so that probes and small
//! writes do not queue behind them. Watches always leave half of one connection's streams to requests.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};

use super::connection::{
    ConnectionHealth, ConnectionState, Http2Connection, StreamClass, StreamSlot,
};
use super::connector::{Connector, apply_connect_timeout};
use crate::runtime::client::Error;
use crate::runtime::task::AbortOnDropHandle;

/// Exceeded only if watches need more streams than this many connections have.
const MAX_CONNECTIONS: usize = 3;
/// Bounds the connections that one request opens to a server that closes each immediately.
const MAX_CONNECT_ATTEMPTS: usize = 3;

type PendingConnection = Shared<BoxFuture<'static, Result<(), Error>>>;

pub(super) struct ConnectionPool {
    connector: Arc<Connector>,
    received_bytes: Arc<AtomicU64>,
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    /// Oldest first.
    connections: Vec<Arc<Http2Connection>>,
    /// One connection is opened at a time, and all requests that wait for it share its result.
    pending_connection: Option<PendingConnection>,
    is_http2_unsupported: bool,
}

impl PoolState {
    fn collect_states(&mut self) -> Vec<ConnectionState> {
        let mut states = Vec::with_capacity(self.connections.len());
        self.connections.retain(|connection| {
            let state = connection.get_state();
            let is_retained = state.health != ConnectionHealth::Closed;
            states.extend(is_retained.then_some(state));
            is_retained
        });
        states
    }
}

impl ConnectionPool {
    pub(super) fn new(connector: Arc<Connector>) -> Self {
        Self {
            connector,
            received_bytes: Arc::default(),
            state: Mutex::default(),
        }
    }

    pub(super) fn get_received_bytes(&self) -> u64 {
        self.received_bytes.load(Ordering::Relaxed)
    }

    /// Reserves a stream, and connects if necessary. `None` if the server does not support HTTP/2.
    pub(super) async fn acquire_stream(
        self: &Arc<Self>,
        class: StreamClass,
    ) -> Result<Option<StreamSlot>, Error> {
        let mut connect_error = None;
        let mut attempt_count = 0;
        let mut previous_open_count = 0;
        loop {
            let pending_connection = {
                let mut pool = self.lock_state();
                let states = pool.collect_states();
                // After a failure, such as too many open files, an existing connection must do.
                let max_connections = if connect_error.is_some() {
                    0
                } else {
                    MAX_CONNECTIONS
                };
                if let Some(index) = select_connection(&states, class, max_connections) {
                    return Ok(Some(pool.connections[index].clone().reserve_stream(class)));
                }
                if pool.is_http2_unsupported {
                    return Ok(None);
                }
                if let Some(error) = connect_error {
                    return Err(error);
                }
                let open_count = iter_open(&states).count();
                attempt_count += usize::from(open_count <= previous_open_count);
                previous_open_count = open_count;
                if attempt_count > MAX_CONNECT_ATTEMPTS {
                    return Err(Error::Unreachable(
                        "the server closed the connection".into(),
                    ));
                }
                // A task that its runtime cancelled has not removed itself.
                pool.pending_connection
                    .take_if(|pending| pending.peek().is_some());
                if pool.pending_connection.is_none()
                    && states.len() >= MAX_CONNECTIONS
                    && let Some(index) = states.iter().position(is_evictable)
                {
                    pool.connections.remove(index).abort_streams();
                }
                pool.pending_connection
                    .get_or_insert_with(|| self.spawn_connect(class))
                    .clone()
            };
            connect_error = pending_connection.await.err();
        }
    }

    /// Connects in a task, which continues if a request is cancelled, and ends with the pool.
    fn spawn_connect(self: &Arc<Self>, class: StreamClass) -> PendingConnection {
        let connector = self.connector.clone();
        let received_bytes = self.received_bytes.clone();
        let connect = async move {
            let Some(stream) = connector
                .connect_http2(class == StreamClass::Upload)
                .await?
            else {
                return Ok(None);
            };
            Http2Connection::perform_handshake(stream, received_bytes)
                .await
                .map(Some)
        };
        let pool = Arc::downgrade(self);
        let task = tokio::spawn(async move {
            let result = apply_connect_timeout(connect).await;
            let Some(pool) = pool.upgrade() else {
                return Ok(());
            };
            let mut state = pool.lock_state();
            state.pending_connection = None;
            match result? {
                Some(connection) => state.connections.push(Arc::new(connection)),
                None => state.is_http2_unsupported = true,
            }
            Ok(())
        });
        AbortOnDropHandle::new(task)
            .map(|result| result.unwrap_or_else(|error| Err(Error::from_transport_error(&error))))
            .boxed()
            .shared()
    }

    fn lock_state(&self) -> MutexGuard<'_, PoolState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn iter_open(
    states: &[ConnectionState],
) -> impl Iterator<Item = (usize, &ConnectionState)> + Clone {
    let states = states.iter().enumerate();
    states.filter(|(_, state)| state.health == ConnectionHealth::Open)
}

/// Whether the connection may be closed to stay within [`MAX_CONNECTIONS`]. Its watches resume.
fn is_evictable(state: &ConnectionState) -> bool {
    match state.health {
        ConnectionHealth::Open => false,
        ConnectionHealth::Draining => {
            state.count_all_streams() == state.count_streams(StreamClass::Watch)
        }
        ConnectionHealth::Unresponsive | ConnectionHealth::Closed => true,
    }
}

/// The index of the connection for a new stream. `None` if another connection must be opened.
fn select_connection(
    states: &[ConnectionState],
    class: StreamClass,
    max_connections: usize,
) -> Option<usize> {
    let count_watches = |state: &ConnectionState| state.count_streams(StreamClass::Watch);
    let has_uploads = |state: &ConnectionState| state.count_streams(StreamClass::Upload) > 0;
    let request_connections =
        iter_open(states).filter(|(_, state)| count_watches(state) <= state.max_streams / 2);
    let mut available =
        iter_open(states).filter(|(_, state)| state.count_all_streams() < state.max_streams);
    let default_connection = available.clone().find(|(_, state)| !has_uploads(state));
    let preferred = match class {
        StreamClass::Watch => {
            let mut candidates = iter_open(states).filter(|(index, state)| {
                let has_alternative = request_connections
                    .clone()
                    .any(|(other, _)| other != *index);
                count_watches(state) < state.max_streams / if has_alternative { 1 } else { 2 }
            });
            return candidates.next().map(|(index, _)| index);
        }
        StreamClass::Request => default_connection,
        StreamClass::Upload => {
            let default_index = default_connection.map(|(index, _)| index);
            let upload_connection = available.clone().find(|(_, state)| has_uploads(state));
            upload_connection.or_else(|| available.find(|(index, _)| Some(*index) != default_index))
        }
    };
    let can_connect =
        || states.iter().filter(|state| !is_evictable(state)).count() < max_connections;
    let selected = match preferred {
        None if !can_connect() => {
            request_connections.min_by_key(|(_, state)| state.count_all_streams())
        }
        preferred => preferred,
    };
    selected.map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::StreamClass::*;
    use super::*;

    /// Opens `count` streams on a server with a limit of 100, and returns the last one's connection.
    fn open_streams(states: &mut Vec<ConnectionState>, class: StreamClass, count: usize) -> usize {
        let mut last_index = 0;
        for _ in 0..count {
            last_index = loop {
                match select_connection(states, class, MAX_CONNECTIONS) {
                    Some(index) => break index,
                    None => states.push(ConnectionState {
                        max_streams: 100,
                        ..Default::default()
                    }),
                }
            };
            states[last_index].stream_counts[class as usize] += 1;
        }
        last_index
    }

    #[test]
    fn watches_leave_streams_for_requests() {
        for (watch_count, expected_connection_count) in [(50, 1), (150, 2), (250, 3), (700, 8)] {
            let mut states = Vec::new();
            open_streams(&mut states, Watch, watch_count);
            open_streams(&mut states, Request, 50);
            assert_eq!(states.len(), expected_connection_count, "{watch_count}");
            assert!(states.iter().all(|state| state.count_all_streams() <= 100));
        }
    }

    #[test]
    fn requests_queue_on_three_connections() {
        let mut states = Vec::new();
        open_streams(&mut states, Request, 1000);
        open_streams(&mut states, Upload, 1000);
        open_streams(&mut states, Watch, 250);
        assert_eq!(states.len(), MAX_CONNECTIONS);
    }

    #[test]
    fn uploads_share_a_connection_that_requests_avoid() {
        let mut states = Vec::new();
        open_streams(&mut states, Watch, 5);
        assert_eq!(open_streams(&mut states, Upload, 10), 1);
        assert_eq!(open_streams(&mut states, Request, 10), 0);
        assert_eq!(states.len(), 2);
    }

    #[test]
    fn streams_avoid_connections_that_are_not_open() {
        for health in [ConnectionHealth::Unresponsive, ConnectionHealth::Draining] {
            for class in [Watch, Request, Upload] {
                let states = [ConnectionState {
                    health,
                    max_streams: 100,
                    ..Default::default()
                }; 3];
                assert_eq!(select_connection(&states, class, MAX_CONNECTIONS), None);
            }
        }
    }
}
