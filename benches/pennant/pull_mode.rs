//! Compares pull mode with push mode on real API servers, and reconnects SIMULATED agents.
//!
//! `PENNANT_BENCH_TEMPLATES`, `PENNANT_BENCH_MEMBERS`, `PENNANT_BENCH_EDITS`, `PENNANT_BENCH_RUNS`
//! and `PENNANT_BENCH_AGENTS` set the sizes. Linux only, because memory usage is read from `/proc`.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use pennant::api::cluster::Cluster;
use pennant::api::gateway::{
    AGENT_NAME, AgentCredential, CONFIG_MAP_NAME, GatewayEndpoint, REGISTRATION_PATH,
};
use pennant::api::labels::SYSTEM_NAMESPACE;
use pennant::controller::agent::run_agent;
use pennant::runtime::client::{ApiRequest, Client};
use pennant::runtime::gateway_client::{build_agent_client, generate_certificate_request};
use pennant::sandbox::cluster::ReservedPort;
use pennant::sandbox::fleet::get_region;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use serde_json::{Value, json};
use tokio::net::TcpSocket;
use tokio::task::JoinSet;

use crate::harness::{
    BackgroundProcess, TestHub, TestServer, assert_stays_true_for, block_on, create_temp_directory,
    wait_until,
};
use crate::propagation::fleet::{WatchedMembers, build_apply_closure};
use crate::propagation::{read_peak_memory_mib, wait_until_writes_stop, workload};
use crate::{compute_percentile, read_size_variable};

const MEASUREMENT_NAMES: [&str; 5] = [
    "First rollout, s",
    "Override edit, s",
    "Single edit p50, ms",
    "Agent peak RSS, MiB",
    "  without mapped files, MiB",
];
const CERTIFICATE_LIFETIME_SECONDS: i64 = 86_400;
/// Exceeds the default `--cluster-failure-threshold`.
const OBSERVATION_PERIOD: Duration = Duration::from_secs(20);

pub fn run_benchmark() {
    let run_count = read_size_variable("RUNS", 3);
    let runs: Vec<_> = (0..run_count)
        .map(|_| [false, true].map(measure_mode))
        .collect();
    println!("Medians of {run_count} alternating runs");
    println!("{:<28}{:>10}{:>10}", "", "push", "pull");
    for (index, name) in MEASUREMENT_NAMES.into_iter().enumerate() {
        let cells = [0, 1].map(|mode| {
            let median = compute_percentile(
                runs.iter().filter_map(|run| run[mode][index]).collect(),
                0.5,
            );
            median.map_or(format!("{:>10}", "-"), |value| format!("{value:>10.2}"))
        });
        println!("{name:<28}{}", cells.concat());
    }
    measure_reconnection(read_size_variable("AGENTS", 1000));
}

/// Returns the values of [`MEASUREMENT_NAMES`].
fn measure_mode(is_pull: bool) -> [Option<f64>; 5] {
    let template_count = read_size_variable("TEMPLATES", 1000);
    let hub = TestHub::start_with_gateway(TestServer::start_hub(), &["--leader-elect=false"]);
    let members = WatchedMembers::start_servers(read_size_variable("MEMBERS", 3));
    for (index, server) in members.servers.iter().enumerate() {
        if is_pull {
            hub.add_pull_member(server);
        } else {
            // As the agent does, the hub then uses a ServiceAccount, whose requests cost the member
            // more than an administrator's.
            let kubeconfig = server.get_kubeconfig_path();
            hub.run_pennant(&["join", server.name(), "--cluster-kubeconfig", &kubeconfig])
                .expect_success();
            hub.wait_until_ready(server.name());
        }
        let region = json!({"region": get_region(index)});
        let patch = json!({"metadata": {"labels": region}, "spec": region});
        hub.patch_object("Cluster", "", server.name(), patch);
    }
    hub.apply_objects(workload::build_namespaces());
    hub.apply_objects(workload::build_override_policies());
    let build_apply = |objects| build_apply_closure(vec![(&hub, objects)]);
    build_apply((0..template_count).map(workload::build_template).collect())();
    let wait_until_idle = || wait_until_writes_stop(|| hub.count_writes() + members.count_writes());
    wait_until_idle();

    let changes = [
        ("1", workload::build_propagation_policy()),
        ("2", workload::build_label_override_policy("2")),
    ];
    let [rollout_seconds, override_seconds] = changes.map(|(round, change)| {
        let duration = members.measure_propagation(
            ("round", round),
            template_count,
            build_apply(vec![change]),
        );
        wait_until_idle();
        members.verify_objects(template_count, round);
        Some(duration.as_secs_f64())
    });
    let measure_edit = |number| {
        std::thread::sleep(Duration::from_millis(200));
        let edit_id = format!("n{number}");
        let apply_edit = build_apply(vec![workload::build_edited_template(&edit_id)]);
        members
            .measure_propagation(("edit", &edit_id), 1, apply_edit)
            .as_secs_f64()
            * 1000.0
    };
    let samples = (0..read_size_variable("EDITS", 100))
        .map(measure_edit)
        .collect();
    let agents = hub.agents.lock().unwrap();
    let peaks: Vec<_> = (agents.values())
        .filter_map(|agent| read_memory_peaks_mib(agent.process.pid()))
        .collect();
    let find_maximum = |index: usize| peaks.iter().map(|peak| peak[index]).reduce(f64::max);
    [
        rollout_seconds,
        override_seconds,
        compute_percentile(samples, 0.5),
        find_maximum(0),
        find_maximum(1),
    ]
}

/// The peak RSS, with and without the pages of mapped files, which are mostly the executable's.
fn read_memory_peaks_mib(pid: u32) -> Option<[f64; 2]> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let read_mib = |field: &str| {
        let kib = status.split_once(field)?.1.split_whitespace().next()?;
        Some(kib.parse::<f64>().ok()? / 1024.0)
    };
    let peak_mib = read_mib("VmHWM:")?;
    Some([peak_mib, peak_mib - read_mib("RssFile:")?])
}

/// The API server of a SIMULATED agent, which runs the real agent's code in this process.
struct SimulatedMember {
    secret: Value,
    /// The first probe since this was last cleared.
    probed_at: Mutex<Option<Instant>>,
}

/// The first path segment is the member's index, which is also its cluster UID.
fn handle_request(
    members: &[SimulatedMember],
    request: &Request<Incoming>,
) -> Response<Full<Bytes>> {
    let (index, path) = request.uri().path()[1..].split_once('/').unwrap();
    let member = &members[index.parse::<usize>().unwrap()];
    let body = match path {
        "readyz" => {
            member
                .probed_at
                .lock()
                .unwrap()
                .get_or_insert_with(Instant::now);
            json!("ok")
        }
        "api/v1/namespaces/kube-system" => json!({"metadata": {"uid": index}}),
        _ if path.ends_with(AGENT_NAME) => member.secret.clone(),
        _ => Value::Null,
    };
    let code = if body.is_null() {
        StatusCode::NOT_FOUND
    } else {
        StatusCode::OK
    };
    Response::builder()
        .status(code)
        .body(body.to_string().into())
        .unwrap()
}

fn register_simulated_member(
    hub: &TestHub,
    gateway: &GatewayEndpoint,
    index: usize,
) -> SimulatedMember {
    let token = hub.run_pennant(&["token", "create"]).expect_success();
    let (key_pem, certificate_request) =
        generate_certificate_request(CERTIFICATE_LIFETIME_SECONDS).unwrap();
    let mut credential = AgentCredential {
        gateway: gateway.clone(),
        proxy_url: String::new(),
        cluster_name: format!("member{index}"),
        certificate_pem: String::new(),
        key_pem,
        lifetime_seconds: CERTIFICATE_LIFETIME_SECONDS,
    };
    let request = json!({
        "token": token.trim(),
        "clusterName": credential.cluster_name,
        "clusterId": index.to_string(),
        "certificate": certificate_request,
    });
    let request = ApiRequest::create(REGISTRATION_PATH, &request);
    let response = block_on(async {
        build_agent_client(&credential)
            .unwrap()
            .send_request(request)
            .await
    });
    let response: Value = serde_json::from_slice(&response.unwrap()).unwrap();
    credential.certificate_pem = response["certificate"].as_str().unwrap().to_owned();
    SimulatedMember {
        secret: json!({"data": credential.to_secret_data()}),
        probed_at: Mutex::default(),
    }
}

/// Dropping the result stops the agents and their server.
async fn start_simulated_agents(members: Arc<[SimulatedMember]>) -> JoinSet<()> {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let listener = socket.listen(4096).unwrap();
    let mut tasks = JoinSet::new();
    for index in 0..members.len() {
        let url = format!("http://{}/{index}", listener.local_addr().unwrap());
        let client = Client::new(kube::Config::new(url.parse().unwrap())).unwrap();
        tasks.spawn(async move { match run_agent(client, SYSTEM_NAMESPACE).await {} });
    }
    tasks.spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let members = members.clone();
            let service = hyper::service::service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(handle_request(&members, &request)))
            });
            tokio::spawn(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(stream), service),
            );
        }
    });
    tasks
}

/// Stops the leader while a standby has the address that the agents connect to.
fn measure_reconnection(agent_count: usize) {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum,
            ..limit
        },
    )
    .unwrap();
    let hub = TestHub::start_with_gateway(TestServer::start_hub(), &["--leader-elect=false"]);
    let config_map = hub.wait_for_object("ConfigMap", SYSTEM_NAMESPACE, CONFIG_MAP_NAME, |_| true);
    let gateway = GatewayEndpoint::from_config_map(&config_map).unwrap();
    let mut seconds = Vec::new();
    let register_member = |index| {
        let started_at = Instant::now();
        let member = register_simulated_member(&hub, &gateway, index);
        seconds.push(started_at.elapsed().as_secs_f64());
        member
    };
    let members: Arc<[_]> = (0..agent_count).map(register_member).collect();
    let tenth = agent_count.div_ceil(10);
    let [first, last] = [&seconds[..tenth], &seconds[agent_count - tenth..]]
        .map(|samples| compute_percentile(samples.to_vec(), 0.5).unwrap() * 1000.0);
    println!("Registration, median: {first:.0} ms in the first tenth, {last:.0} ms in the last");
    hub.kill_controller();
    let leader_port = ReservedPort::new(0).unwrap();
    let mut leader = BackgroundProcess::spawn_command(
        hub.build_pennant_command()
            .args(["hub", "--gateway-url", &gateway.url])
            .arg(format!(
                "--gateway-listen=127.0.0.1:{}",
                leader_port.number()
            )),
        &create_temp_directory("leader").join("hub.log"),
    );
    wait_until("the first process leads", || {
        leader.read_log().contains("serving the gateway")
    });
    hub.restart_controller_with_flags(&["--log-level=warn"]);
    let _agents = block_on(start_simulated_agents(members.clone()));
    let is_ready =
        |cluster: &Value| Cluster::from_object(cluster).unwrap().get_readiness() == Some(true);
    wait_until("all members are ready", || {
        hub.list_objects("Cluster", "").iter().all(is_ready)
    });
    let cluster_events = hub.record_watch_events("Cluster", "");
    let lease_events = hub.record_watch_events("Lease", SYSTEM_NAMESPACE);
    let previous_holder =
        hub.list_objects("Lease", SYSTEM_NAMESPACE)[0]["spec"]["holderIdentity"].take();

    // The leader releases its Lease as it exits, and the standby acquires it at its next poll.
    leader.send_signal(Signal::TERM);
    while leader.poll_exit_status().is_none() {
        std::thread::sleep(Duration::from_millis(1));
    }
    let (exited_at, exit_time) = (Instant::now(), Timestamp::now());
    for member in members.iter() {
        *member.probed_at.lock().unwrap() = None;
    }
    let delays: Vec<f64> = wait_until("the new leader has probed every member", || {
        let get_delay = |member: &SimulatedMember| {
            Some(((*member.probed_at.lock().unwrap())? - exited_at).as_secs_f64())
        };
        members.iter().map(get_delay).collect::<Option<_>>()
    });
    assert_stays_true_for(OBSERVATION_PERIOD, "no member becomes not ready", || {
        cluster_events.get_applied_objects().iter().all(is_ready)
    });
    let mut lease_specs = lease_events
        .get_applied_objects()
        .into_iter()
        .map(|mut lease| lease["spec"].take());
    let acquisition = lease_specs.find(|spec| {
        spec["holderIdentity"] != previous_holder && spec["holderIdentity"].as_str() > Some("")
    });
    let acquire_time: Timestamp = acquisition.unwrap()["renewTime"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    let election_seconds = exit_time.duration_until(acquire_time).as_secs_f64();
    let [median, maximum] = [0.5, 1.0]
        .map(|quantile| compute_percentile(delays.clone(), quantile).unwrap() - election_seconds);
    println!(
        "{agent_count} SIMULATED agents: probed by the new leader {median:.2} s (median) and {maximum:.2} s (last) \
         after it acquired the Lease, which took {election_seconds:.2} s; none became not ready; peak hub memory {:.0} MiB",
        read_peak_memory_mib(&hub).unwrap()
    );
}
