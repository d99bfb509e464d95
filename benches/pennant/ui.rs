//! Times the pages of `pennant ui` on a real hub with SIMULATED members.
//!
//! `PENNANT_BENCH_MEMBERS` and `PENNANT_BENCH_TEMPLATES` set the sizes. With `PENNANT_BENCH_BROWSER=1`,
//! `tests/browser/run measure` also times each page in Chromium.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::{
    BackgroundProcess, IntoManifests, TestHub, create_temp_directory, wait_until,
};
use crate::propagation::fleet::build_apply_closure;
use crate::propagation::workload;
use crate::scale::measure_convergence_seconds;
use crate::simulation::SimulatedFleet;
use crate::{compute_percentile, read_size_variable};

const REQUEST_COUNT: usize = 5;
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(120);
const POLICY_PATH: &str = "/policies/ClusterPropagationPolicy/-/everywhere";
/// Each path, and a text that only the complete page has.
const PAGES: [(&str, &str); 10] = [
    ("/", "member0"),
    ("/workloads", "healthy"),
    ("/workloads?page=2&columns=2", "healthy"),
    ("/workloads?kind=all&q=app-12", "app-12"),
    ("/workloads?skew=1", "Nothing matches"),
    ("/objects/Deployment.apps/team-3/app-3", "Changed fields"),
    ("/rollouts/team-1/app-1-deployment", "canary"),
    ("/databases/default/orders", "orders-postgresql-0"),
    ("/policies", "idle-0"),
    (POLICY_PATH, "app-"),
];

struct UiSession {
    address: String,
    base_path: String,
    cookie: String,
}

impl UiSession {
    /// `request_line` is the method and the path. HTTP/1.0 keeps the response unchunked.
    fn open_request(&self, request_line: &str, accept: &str, body: &str) -> TcpStream {
        let Self {
            address,
            base_path,
            cookie,
        } = self;
        let (method, path) = request_line.split_once(' ').unwrap();
        let mut stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(RESPONSE_TIMEOUT)).unwrap();
        let request = format!(
            "{method} {base_path}{path} HTTP/1.0\r\nHost: {address}\r\nOrigin: http://{address}\r\n\
             Cookie: {cookie}\r\nAccept: {accept}\r\nContent-Length: {}\r\n\
             Content-Type: application/x-www-form-urlencoded\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    fn send_request(&self, request_line: &str, body: &str) -> String {
        let mut response = String::new();
        self.open_request(request_line, "text/html", body)
            .read_to_string(&mut response)
            .unwrap();
        response
    }

    /// Returns the seconds until `path` is served with `expected_text`.
    fn time_page(&self, path: &str, expected_text: &str) -> f64 {
        let started_at = Instant::now();
        loop {
            let response = self.send_request(&format!("GET {path}"), "");
            let is_loading = response.starts_with("HTTP/1.0 202")
                || (response.contains(r#"id="incomplete""#) && !response.contains(expected_text));
            if !is_loading {
                assert!(
                    response.contains(expected_text),
                    "{path} lacks {expected_text:?}: {response:.6000}"
                );
                return started_at.elapsed().as_secs_f64();
            }
        }
    }
}

fn populate_hub(
    hub: &TestHub,
    member_count: usize,
    template_count: usize,
) -> std::sync::Arc<SimulatedFleet> {
    let simulation = SimulatedFleet::join_hub(hub, member_count);
    hub.apply_objects(workload::build_namespaces());
    hub.apply_objects(workload::build_override_policies());
    let selectors = json!([{"apiVersion": "apps/v1", "kind": "Deployment", "name": "app-1"}]);
    let waves =
        json!([{"name": "canary", "clusters": {"clusterNames": ["member0"]}}, {"name": "rest"}]);
    hub.apply_objects(json!({
        "apiVersion": "pennant.dev/v1alpha1",
        "kind": "RolloutPolicy",
        "metadata": {"name": "staged", "namespace": "team-1"},
        "spec": {"resourceSelectors": selectors, "waves": waves},
    }));
    build_apply_closure(vec![(
        hub,
        (0..template_count).map(workload::build_template).collect(),
    )])();
    hub.apply_objects(workload::build_propagation_policy());
    measure_convergence_seconds(hub, || {
        simulation.apply_count.load(Ordering::Relaxed) >= member_count * template_count
    });

    // The hub labels the pods of this definition. A simulated member has no Patroni to do so.
    hub.apply_objects(include_str!(
        "../../tests/lab/fixtures/0.1.0/postgresql.yaml"
    ));
    let mut database = include_str!("../../tests/lab/fixtures/0.1.0/postgresql-example.yaml")
        .into_objects()
        .swap_remove(0);
    database["metadata"]["name"] = "orders".into();
    let selectors = json!([{"apiVersion": database["apiVersion"], "kind": "Cluster"}]);
    let metadata = json!({"name": "orders", "namespace": "default"});
    let policy = workload::build_policy(
        "PropagationPolicy",
        metadata,
        json!({"resourceSelectors": selectors, "placement": {}}),
    );
    hub.apply_objects(vec![database, policy]);
    wait_until("the database is running", || {
        hub.list_objects("Cluster.apps.kubeblocks.io", "default")
            .iter()
            .all(|database| database["status"]["phase"] == "Running")
    });
    simulation
}

/// Returns the seconds from a change of a Cluster until the open Fleet page has it.
fn time_live_update(hub: &TestHub, session: &UiSession) -> f64 {
    let mut lines = BufReader::new(session.open_request("GET /", "text/event-stream", ""))
        .lines()
        .map(Result::unwrap);
    lines.find(|line| line.starts_with("data:")).unwrap();
    let started_at = Instant::now();
    hub.patch_object(
        "Cluster.cluster.karmada.io",
        "",
        "member0",
        json!({"metadata": {"labels": {"edited": "yes"}}}),
    );
    lines.find(|line| line.contains("edited=yes")).unwrap();
    started_at.elapsed().as_secs_f64()
}

pub fn run_benchmark() {
    let member_count = read_size_variable("MEMBERS", 100);
    let template_count = read_size_variable("TEMPLATES", 10_000);
    let hub = TestHub::start_without_members();
    let _simulation = populate_hub(&hub, member_count, template_count);
    println!("{template_count} templates on {member_count} SIMULATED members");

    let started_at = Instant::now();
    let log_path = create_temp_directory("ui").join("ui.log");
    let process = BackgroundProcess::spawn_command(
        hub.build_pennant_command().args(["ui", "--no-open"]),
        &log_path,
    );
    wait_until("pennant ui prints its URL", || {
        process.read_log().contains('\n')
    });
    let log = process.read_log();
    let url = log.lines().next().unwrap();
    let (address, query) = url.trim_start_matches("http://").split_once('/').unwrap();
    let mut session = UiSession {
        address: address.to_owned(),
        base_path: String::new(),
        cookie: String::new(),
    };
    let response = session.send_request(&format!("GET /{query}"), "");
    let (_, set_cookie) = response.split_once("set-cookie: ").unwrap();
    let (cookie, attributes) = set_cookie.split_once("; Path=").unwrap();
    session.cookie = cookie.to_owned();
    session.base_path = attributes.split_once("/;").unwrap().0.to_owned();
    for (path, expected_text) in &PAGES[..2] {
        session.time_page(path, expected_text);
        println!(
            "From the start of the command until {path}: {:.2} s",
            started_at.elapsed().as_secs_f64()
        );
    }

    wait_until("the lists are complete", || {
        !(session.send_request("GET /workloads", "")).contains(r#"id="incomplete""#)
    });
    let seconds = started_at.elapsed().as_secs_f64();
    println!("From the start of the command until every list is complete: {seconds:.2} s");

    for (path, expected_text) in PAGES {
        let samples =
            Vec::from_iter((0..REQUEST_COUNT).map(|_| session.time_page(path, expected_text)));
        println!(
            "{path}: first {:.2} s, median {:.2} s",
            samples[0],
            compute_percentile(samples.clone(), 0.5).unwrap()
        );
    }
    if std::env::var_os("PENNANT_BENCH_BROWSER").is_some() {
        let status = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/browser/run"))
            .args([
                "measure",
                &format!("http://{address}{}", session.base_path),
                &session.cookie,
            ])
            .args(PAGES.map(|(path, _)| path))
            .status();
        println!("Chromium: {}", status.unwrap());
    }

    let mut policy = workload::build_propagation_policy();
    policy["spec"]["placement"]["clusterAffinity"]["exclude"] = json!(["member0"]);
    let body = form_urlencoded::Serializer::new(String::new())
        .append_pair("yaml", &policy.to_string())
        .finish();
    let started_at = Instant::now();
    let response = session.send_request(&format!("POST {POLICY_PATH}"), &body);
    assert!(
        response.contains(&format!("{template_count} to delete")),
        "{response:.2000}"
    );
    println!(
        "Diff of a policy edit that changes every template: {:.2} s",
        started_at.elapsed().as_secs_f64()
    );
    let file = create_temp_directory("policy").join("policy.json");
    std::fs::write(&file, policy.to_string()).unwrap();
    let started_at = Instant::now();
    let output = hub.run_pennant(&["diff", "-o", "html", "-f", file.to_str().unwrap()]);
    assert!(
        output
            .stdout
            .contains(&format!("{template_count} to delete")),
        "{}",
        output.stderr
    );
    println!(
        "The same with `pennant diff -o html`: {:.2} s",
        started_at.elapsed().as_secs_f64()
    );
    // Last, since the hub then plans every template again, on the same cores.
    println!("Live update: {:.2} s", time_live_update(&hub, &session));
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap_or_default();
    println!(
        "{}",
        status
            .lines()
            .find(|line| line.starts_with("VmHWM"))
            .unwrap_or_default()
            .replace("VmHWM:", "Peak memory of `pennant ui`:")
    );
}
