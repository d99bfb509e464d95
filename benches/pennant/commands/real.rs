//! Times the commands that need no pods, on a hub with two real members.

use std::time::{Duration, Instant};

use pennant::sandbox::cluster::ReservedPort;
use pennant::sandbox::executables::Executable;
use serde_json::{Value, json};

use super::bundle::{self, NAMESPACE};
use super::{CommandTimer, apply, karmada};
use crate::compute_percentile;
use crate::harness::{
    CommandRunner, IntoManifests, TestHub, TestServer, build_tool_command, wait_until,
};
use crate::propagation::{read_cpu_seconds, read_peak_memory_mib};
use crate::scale::measure_convergence_seconds;

const OFFLINE_COMMANDS: [&str; 9] = [
    "version",
    "completion bash",
    "examples",
    "interpret -f HOOKS --check",
    "interpret -f HOOKS --operation interpretHealth --observed-file POOL",
    "lint -f BUNDLE -f CLUSTERS",
    "render -f BUNDLE -f CLUSTERS",
    "explain deploy/chart-0 -f BUNDLE -f CLUSTERS",
    "diff -f BUNDLE -f CLUSTERS --base BUNDLE CLUSTERS",
];
const JOIN_COMMANDS: [&str; 2] = [
    "join eu --cluster-kubeconfig EU",
    "join us --cluster-kubeconfig US",
];
const APPLY_COMMANDS: [&str; 2] = ["apply -f BUNDLE", "wait -f BUNDLE --for applied"];
const STEADY_STATE_COMMANDS: [&str; 31] = [
    "apply -f BUNDLE --dry-run=server",
    "diff -f BUNDLE",
    "render --cluster eu",
    "lint",
    "explain deploy/chart-0",
    "wait deploy/chart-0 --for applied",
    "get deploy",
    "get deploy,svc,cm -s all",
    "status",
    "status deploy/chart-0",
    "doctor",
    "prune --dry-run",
    "rebalance --all --dry-run",
    "rebalance deploy/chart-0",
    "revert --all",
    "drain us --dry-run",
    "describe deploy chart-0",
    "api-resources",
    "api-versions",
    "top pod",
    "create configmap note",
    "label configmap note tier=gold",
    "annotate configmap note owner=me",
    r#"patch configmap note -p {"data":{"a":"1"}}"#,
    "edit configmap note",
    "promote configmap legacy -C eu",
    "delete configmap note",
    "cordon us",
    "uncordon us",
    "taint us zone=old:NoSchedule",
    "taint us zone-",
];
/// `EDITED` changes every Deployment and CronJob of `BUNDLE`.
const CHANGED_DIFF_COMMANDS: [&str; 3] = [
    "diff -f EDITED",
    "diff -f EDITED -o markdown",
    "diff -f EDITED -o html",
];
/// Commands that run in a namespace with one object.
const OTHER_NAMESPACE_COMMANDS: [&str; 3] = [
    "explain cm/apart",
    "wait cm/apart --for applied",
    "rebalance cm/apart",
];
const INSTALL_COMMANDS: [&str; 2] = ["init --no-wait --image=example:1", "deinit --purge"];
const POLICY_WRITE_COUNT: usize = 30;

pub fn measure_commands(timer: &mut CommandTimer, chart_count: usize) {
    let objects = bundle::build_bundle(chart_count);
    let members = ["eu", "us"].map(TestServer::start_member);
    write_files(timer, &objects, &members);
    let hub = TestHub::start_with_gateway(TestServer::start_hub(), &["--leader-elect=false"]);
    let build_namespaced_command = |namespace: &str| {
        let mut command = hub.build_pennant_command();
        command
            .env("KUBE_EDITOR", "sed -i s/gold/silver/")
            .args(["-n", namespace]);
        command
    };
    let build_command = || build_namespaced_command(NAMESPACE);
    timer.time_commands(build_command, "", &OFFLINE_COMMANDS);
    timer.time_commands(
        || members[1].build_pennant_command(),
        "(on a host that runs no pods)",
        &INSTALL_COMMANDS,
    );
    apply::measure_commands(timer, &objects);

    timer.time_commands(build_command, "", &JOIN_COMMANDS);
    timer.time_commands(
        || build_namespaced_command("default"),
        "",
        &["apply -f APART --all-clusters"],
    );
    timer.time_commands(build_command, "", &APPLY_COMMANDS);
    for member in &members {
        serve_metrics(member);
    }
    members[0].apply_objects(build_config_map(NAMESPACE, "legacy"));
    measure_convergence_seconds(&hub, || true);
    timer.time_commands(
        || build_namespaced_command("default"),
        "(in another namespace)",
        &OTHER_NAMESPACE_COMMANDS,
    );
    timer.time_commands(build_command, "(again)", &["apply -f BUNDLE"]);
    timer.time_commands(build_command, "", &CHANGED_DIFF_COMMANDS);
    timer.time_commands(build_command, "", &STEADY_STATE_COMMANDS);
    timer.record_measurement(
        "Cumulative hub CPU time",
        read_cpu_seconds(&hub).unwrap() * 1000.0,
    );
    timer.record_measurement("Peak hub memory, MiB", read_peak_memory_mib(&hub).unwrap());
    measure_gateway_commands(timer, &hub);
    measure_policy_writes(timer, &hub);
    timer.time_commands(
        build_command,
        "",
        &["delete -f BUNDLE", "unjoin us --cluster-kubeconfig US"],
    );
}

fn build_config_map(namespace: &str, name: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": name, "namespace": namespace},
    })
}

fn write_files(timer: &mut CommandTimer, objects: &[Value], [eu, us]: &[TestServer; 2]) {
    let build_cluster = |name| {
        json!({
            "apiVersion": "cluster.karmada.io/v1alpha1",
            "kind": "Cluster",
            "metadata": {"name": name},
        })
    };
    let pool = "{apiVersion: example.com/v1, kind: WorkerPool, metadata: {name: crew}, \
                spec: {workers: 2}}";
    timer.write_manifests("BUNDLE", objects);
    let edited = json!(objects).to_string().replace(":1.0", ":1.1");
    timer.write_manifests("EDITED", &serde_json::from_str::<Vec<_>>(&edited).unwrap());
    timer.write_manifests("CLUSTERS", &["eu", "us"].map(build_cluster));
    timer.write_manifests("APART", &[build_config_map("default", "apart")]);
    timer.write_manifests(
        "HOOKS",
        &include_str!("../../../policies/custom-kinds/worker-pool.yaml").into_objects(),
    );
    timer.write_manifests("POOL", &pool.into_objects());
    timer.placeholders.extend([
        ("EU", eu.get_kubeconfig_path()),
        ("US", us.get_kubeconfig_path()),
    ]);
}

/// Installs a CRD that mocks a metrics server without pod metrics.
fn serve_metrics(member: &TestServer) {
    let mut definition =
        karmada::build_crd("pods.metrics.k8s.io", "v1beta1", "PodMetrics", "Namespaced");
    definition["metadata"]["annotations"] = json!({"api-approved.kubernetes.io": "unapproved"});
    member.apply_objects(definition);
    member.list_objects("PodMetrics", "");
}

/// Registers a third member, which is a target of every object, and removes it again.
fn measure_gateway_commands(timer: &mut CommandTimer, hub: &TestHub) {
    let build_command = || hub.build_pennant_command();
    let output = timer.time_closure("token create", || hub.run_pennant(&["token", "create"]));
    let token = output.expect_success().trim().to_owned();
    timer.placeholders.insert("TOKEN", token);
    let lines = ["token list", "token delete TOKEN", "kubeconfig -C eu"];
    timer.time_commands(build_command, "", &lines);

    let kubeconfig = timer.directory.join("gateway-kubeconfig");
    let output = hub.run_pennant(&["kubeconfig", "-C", "eu"]);
    std::fs::write(&kubeconfig, output.expect_success()).unwrap();
    for (route, path) in [
        ("through the gateway", kubeconfig.to_str().unwrap()),
        ("directly", &timer.placeholders["EU"].clone()),
    ] {
        let mut command = build_tool_command(Executable::Kubectl);
        command.args(["get", "deploy", "-A", "-o", "json", "--kubeconfig", path]);
        command.run_to_completion().expect_success();
        let name = format!("kubectl get deploy -A -o json, {route}");
        (timer.time_closure(&name, || command.run_to_completion())).expect_success();
    }

    let member = TestServer::start_member("edge");
    timer
        .placeholders
        .insert("EDGE", member.get_kubeconfig_path());
    let mut command = hub.build_register_command(&member, &hub.format_gateway_url());
    (timer.time_closure("register", || command.run_to_completion())).expect_success();
    timer.time_commands(
        build_command,
        "",
        &["unregister edge --cluster-kubeconfig EDGE"],
    );
}

fn measure_policy_writes(timer: &mut CommandTimer, hub: &TestHub) {
    let measure_median = || {
        let measure_sample = |number| {
            std::thread::sleep(Duration::from_millis(100));
            let start_time = Instant::now();
            hub.apply_objects(bundle::build_override_policy(
                "chart-0",
                0,
                &format!("value {number}"),
            ));
            start_time.elapsed().as_secs_f64() * 1000.0
        };
        measure_convergence_seconds(hub, || true);
        compute_percentile((0..POLICY_WRITE_COUNT).map(measure_sample).collect(), 0.5).unwrap()
    };
    timer.record_measurement("Storing a policy", measure_median());
    let port = ReservedPort::new(0).unwrap();
    let address = format!("127.0.0.1:{}", port.number());
    let url = format!("https://{address}");
    hub.restart_controller_with_flags(&[
        "--leader-elect=false",
        "--webhook-listen",
        &address,
        "--webhook-url",
        &url,
    ]);
    let mut invalid_policy = bundle::build_override_policy("chart-0", 0, "${cluster.nothing}");
    invalid_policy["spec"]["overrideRules"][0]["variables"] = true.into();
    wait_until("the webhook rejects an invalid policy", || {
        hub.apply_objects(bundle::build_override_policy("chart-0", 0, "valid"));
        hub.try_apply_objects(&invalid_policy).err()
    });
    timer.record_measurement("Storing a policy, with the webhook", measure_median());
}
