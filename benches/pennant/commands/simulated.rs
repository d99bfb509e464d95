//! Times the commands that need pods or healthy workloads, on ten SIMULATED members. There is one
//! workload per chart and one database per ten charts.

use pennant::api::object::ObjectExt;
use serde_json::{Value, json};

use super::CommandTimer;
use super::bundle::{self, NAMESPACE};
use crate::harness::{IntoManifests, TestHub, wait_until};
use crate::propagation::fleet::build_apply_closure;
use crate::simulation::SimulatedFleet;

const MEMBER_COUNT: usize = 10;
const SIMULATED_SUFFIX: &str = "(SIMULATED)";
const POD_COMMANDS: [&str; 7] = [
    "db status",
    "db status db0",
    "db credentials db0 --cluster member0",
    "db connect db0 --cluster member0",
    "logs db0-postgresql-0 -C member0",
    "exec db0-postgresql-0 -C member0 -- true",
    "attach db0-postgresql-0 -C member0",
];
/// These commands only create a DatabaseOperation, whose duration depends on the engine.
const OPERATION_COMMANDS: [&str; 4] = [
    "db switchover db0 --no-wait",
    "db restart db0 --no-wait",
    "db backup db0 --name nightly --no-wait",
    "db restore db0 --backup nightly --no-wait",
];
/// `staged` is the rollout policy that selects every workload.
const ACTIVE_ROLLOUT_COMMANDS: [&str; 7] = [
    "rollout status",
    "rollout status chart-0",
    "rollout history chart-0",
    "rollout diff chart-0",
    "rollout pause staged",
    "rollout resume staged",
    "rollout approve staged --wave rest",
];

pub fn measure_commands(timer: &mut CommandTimer, chart_count: usize) {
    let hub = TestHub::start_without_members();
    let _members = SimulatedFleet::join_hub(&hub, MEMBER_COUNT);
    for index in 0..MEMBER_COUNT {
        hub.wait_until_ready(&format!("member{index}"));
    }
    measure_rollout_commands(timer, &hub, chart_count);
    measure_database_commands(timer, &hub, chart_count.div_ceil(10));
}

fn build_policy(api_version: &str, kind: &str, template: &Value, mut spec: Value) -> Value {
    spec["resourceSelectors"] =
        json!([{"apiVersion": template.api_version(), "kind": template.kind()}]);
    let metadata = json!({"name": "staged", "namespace": template.namespace()});
    json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
}

fn build_all_clusters_policy(template: &Value) -> Value {
    build_policy(
        "policy.karmada.io/v1alpha1",
        "PropagationPolicy",
        template,
        json!({"placement": {}}),
    )
}

fn measure_rollout_commands(timer: &mut CommandTimer, hub: &TestHub, count: usize) {
    let mut workloads = Vec::from_iter(
        (0..count).map(|index| bundle::build_chart(&format!("chart-{index}")).swap_remove(0)),
    );
    let wait_for_rollouts = |description: &str, check: &dyn Fn(&Value) -> bool| {
        wait_until(description, || {
            hub.list_objects("Rollout", NAMESPACE)
                .iter()
                .filter(|rollout| check(&rollout["status"]))
                .count()
                == count
        });
    };
    hub.apply_objects(
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}),
    );
    for requires_approval in [false, true] {
        let canary = json!({"name": "canary", "clusters": {"clusterNames": ["member0"]}});
        let waves = json!({"waves": [canary, {"name": "rest", "approval": requires_approval}]});
        hub.apply_objects(vec![
            build_policy(
                "pennant.dev/v1alpha1",
                "RolloutPolicy",
                &workloads[0],
                waves,
            ),
            build_all_clusters_policy(&workloads[0]),
        ]);
        for workload in &mut workloads {
            workload["spec"]["template"]["spec"]["containers"][0]["image"] =
                format!("service:{requires_approval}").into();
        }
        build_apply_closure(vec![(hub, workloads.clone())])();
        let state = if requires_approval {
            "AwaitingApproval"
        } else {
            "Done"
        };
        wait_for_rollouts(state, &|status| status["waves"][1]["state"] == state);
    }
    let build_command = || {
        let mut command = hub.build_pennant_command();
        command.args(["-n", NAMESPACE]);
        command
    };
    timer.time_commands(build_command, SIMULATED_SUFFIX, &ACTIVE_ROLLOUT_COMMANDS);
    wait_for_rollouts("the rollouts are complete", &|status| {
        status["phase"] == "Complete"
    });
    timer.time_commands(build_command, SIMULATED_SUFFIX, &["rollout undo chart-0"]);
    hub.wait_for_object("Rollout", NAMESPACE, "chart-0-deployment", |rollout| {
        rollout["status"]["phase"] == "RolledBack"
    });
    timer.time_commands(build_command, SIMULATED_SUFFIX, &["rollout retry chart-0"]);
}

fn measure_database_commands(timer: &mut CommandTimer, hub: &TestHub, count: usize) {
    // The hub labels the pods of this definition. A simulated member has no Patroni to do so.
    hub.apply_objects(include_str!(
        "../../../tests/lab/fixtures/0.1.0/postgresql.yaml"
    ));
    let mut database = include_str!("../../../tests/lab/fixtures/0.1.0/postgresql-example.yaml")
        .into_objects()
        .swap_remove(0);
    hub.apply_objects(build_all_clusters_policy(&database));
    for index in 0..count {
        database["metadata"]["name"] = format!("db{index}").into();
        hub.apply_objects(&database);
    }
    wait_until("the databases are running", || {
        hub.list_objects("Cluster.apps.kubeblocks.io", "default")
            .iter()
            .all(|database| database["status"]["phase"] == "Running")
    });
    timer.time_commands(
        || hub.build_pennant_command(),
        SIMULATED_SUFFIX,
        &POD_COMMANDS,
    );
    // Stop the controller, because the simulated members cannot execute these operations.
    hub.kill_controller();
    timer.time_commands(|| hub.build_pennant_command(), "", &OPERATION_COMMANDS);
}
