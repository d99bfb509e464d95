//! Real API servers and a real hub process, for tests and benchmarks. Every function is
//! synchronous and panics on failure.
//!
//! ```ignore
//! // A private API server and `pennant hub`, with the shared members eu, us and ap.
//! let hub = TestHub::start_with_members();
//! // The namespace gets a unique name, because other tests use the same members.
//! let namespace = hub.create_namespace("shop");
//! hub.apply_objects(manifests); // YAML text or JSON values
//! let stdout = hub.run_pennant(&["get", "cm", "-n", &namespace]).expect_success();
//! let object = get_eu_member().wait_for_object("ConfigMap", &namespace, "a", |_| true);
//! let exists = |member: &TestServer| member.get_object("ConfigMap", &namespace, "a").is_some();
//! wait_until("the ConfigMap is deleted from us", || !exists(get_us_member()));
//! assert_stays_true("the ConfigMap exists on eu", || exists(get_eu_member()));
//!
//! // A private member can be stopped, restarted and suspended, and its writes can be counted.
//! let hub = TestHub::start_without_members();
//! let member = TestServer::start_member("eu"); // or `TestServer::start_member_with_node`
//! hub.add_member(&member); // or `hub.add_member_at_url(&member, &proxy.format_url())`
//!
//! // A pull member needs a hub with a gateway.
//! let hub = TestHub::start_with_gateway(TestServer::start_hub(), &["--leader-elect=false"]);
//! hub.add_pull_member(&member);
//! ```
//!
//! Starting a server costs seconds of CPU time, so one test should check several behaviors.
//! [`TestServer::start_hub`] starts an API server without `pennant hub`. [`run_pennant`] runs an
//! offline command, and [`build_tool_command`] prepares the pinned kubectl, kustomize or helm.
#![allow(
    dead_code,
    unused_imports,
    reason = "the tests and the benchmarks each use a subset"
)]

// The paths are explicit because the benchmarks include this file from another directory.
#[path = "harness/candidate.rs"]
mod candidate;
#[path = "harness/http_fault_proxy.rs"]
mod http_fault_proxy;
#[path = "harness/hub.rs"]
mod hub;
#[path = "harness/process.rs"]
mod process;
#[path = "harness/pull_agent.rs"]
mod pull_agent;
#[path = "harness/server.rs"]
mod server;
#[path = "harness/tcp_fault_proxy.rs"]
mod tcp_fault_proxy;

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

pub use candidate::LeaderCandidate;
pub use http_fault_proxy::{FaultMode, HttpFaultProxy};
pub use hub::TestHub;
pub use process::{
    BackgroundProcess, CommandOutput, CommandRunner, build_pennant_command, build_tool_command,
    create_temp_directory, run_pennant, set_pennant_binary,
};
pub use pull_agent::{TestAgent, is_forced_pull_member};
use serde_json::Value;
pub use server::{IntoManifests, TestServer, WatchRecorder};
pub use tcp_fault_proxy::TcpFaultProxy;

/// The timeout of every wait. It is long enough for a heavily loaded machine.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
        .unwrap()
});

/// Runs a future on the runtime that the servers' clients belong to.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    RUNTIME.block_on(future)
}

/// Returns the members eu, us and ap, which run no controllers. All tests share them, so a test
/// must not stop them or count their writes.
pub fn get_shared_members() -> &'static [TestServer; 3] {
    static MEMBERS: LazyLock<[TestServer; 3]> =
        LazyLock::new(|| ["eu", "us", "ap"].map(TestServer::start_member));
    &MEMBERS
}

/// Returns the shared member eu.
pub fn get_eu_member() -> &'static TestServer {
    &get_shared_members()[0]
}

/// Returns the shared member us.
pub fn get_us_member() -> &'static TestServer {
    &get_shared_members()[1]
}

/// Returns the shared member ap.
pub fn get_ap_member() -> &'static TestServer {
    &get_shared_members()[2]
}

/// Returns `prefix` with a suffix that is unique in this process.
pub fn generate_unique_name(prefix: &str) -> String {
    static NEXT_SUFFIX: AtomicUsize = AtomicUsize::new(1);
    format!("{prefix}-{}", NEXT_SUFFIX.fetch_add(1, Ordering::Relaxed))
}

/// Returns whether `actual` has every field of `expected` with an equal value.
pub fn contains_fields(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (Value::Object(_), Value::Object(fields)) => fields
            .iter()
            .all(|(name, field)| contains_fields(&actual[name], field)),
        (Value::Array(actual_items), Value::Array(expected_items)) => {
            actual_items.len() == expected_items.len()
                && actual_items
                    .iter()
                    .zip(expected_items)
                    .all(|(actual, expected)| contains_fields(actual, expected))
        }
        _ => actual == expected,
    }
}

/// The return value of a polled check: `bool`, `Option<T>`, or a `Result` whose last error is
/// printed on timeout.
pub trait PollOutcome {
    type Output;
    fn into_result(self) -> Result<Self::Output, String>;
}

impl PollOutcome for bool {
    type Output = ();
    fn into_result(self) -> Result<(), String> {
        self.then_some(()).into_result()
    }
}

impl<T> PollOutcome for Option<T> {
    type Output = T;
    fn into_result(self) -> Result<T, String> {
        self.ok_or_else(|| "the condition is false".to_owned())
    }
}

impl<T, E: std::fmt::Display> PollOutcome for Result<T, E> {
    type Output = T;
    fn into_result(self) -> Result<T, String> {
        self.map_err(|error| error.to_string())
    }
}

/// Polls `check` until it succeeds and returns its output. Panics after [`WAIT_TIMEOUT`].
#[track_caller]
pub fn wait_until<C: PollOutcome>(description: &str, mut check: impl FnMut() -> C) -> C::Output {
    let start_time = Instant::now();
    loop {
        match check().into_result() {
            Ok(output) => return output,
            Err(error) => assert!(
                start_time.elapsed() < WAIT_TIMEOUT,
                "timed out waiting until {description}: {error}"
            ),
        }
        let interval = start_time.elapsed() / 8;
        sleep(interval.clamp(Duration::from_millis(20), Duration::from_millis(400)));
    }
}

/// Asserts that `check` succeeds at every poll for two seconds.
#[track_caller]
pub fn assert_stays_true<C: PollOutcome>(description: &str, check: impl FnMut() -> C) {
    assert_stays_true_for(Duration::from_secs(2), description, check);
}

/// Asserts that `check` succeeds at every poll for `period`.
#[track_caller]
pub fn assert_stays_true_for<C: PollOutcome>(
    period: Duration,
    description: &str,
    mut check: impl FnMut() -> C,
) {
    let start_time = Instant::now();
    loop {
        let is_last_poll = start_time.elapsed() >= period;
        if let Err(error) = check().into_result() {
            panic!(
                "check failed after {:.1?}: {description}: {error}",
                start_time.elapsed()
            );
        }
        if is_last_poll {
            return;
        }
        sleep(Duration::from_millis(200));
    }
}
