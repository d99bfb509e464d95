//! What a tenant's rollout reports, to the tenant and to monitoring.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::AccessFixture;
use crate::harness::wait_until;

const WORKLOAD: &str = "
apiVersion: pennant.dev/v1alpha1
kind: RolloutPolicy
metadata: {name: manual}
spec:
  resourceSelectors: [{apiVersion: apps/v1, kind: Deployment}]
  waves: [{name: fleet, approval: true}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec: {containers: [{name: main, image: 'web:1'}]}
";

pub(super) fn assert_history_and_metrics_describe_a_rollout(
    fixture @ AccessFixture {
        hub,
        namespace,
        directory,
        ..
    }: &AccessFixture,
) {
    std::fs::write(directory.join("workload.yaml"), WORKLOAD).unwrap();
    fixture
        .run_pennant("editor", "apply -f workload.yaml --cluster eu")
        .expect_success();
    let wait_for_revision = |number: u64| {
        hub.wait_for_object("Rollout", namespace, "web-deployment", |rollout| {
            rollout["status"]["revision"] == number
        })
    };
    let first_time = &wait_for_revision(1)["status"]["history"][0]["created"];
    let first_time: jiff::Timestamp = first_time.as_str().unwrap().parse().unwrap();
    // managedFields has a resolution of one second.
    wait_until("the next second", || {
        jiff::Timestamp::now().as_second() > first_time.as_second()
    });
    fixture
        .run_kubectl("editor", "set image deploy/web main=web:2")
        .expect_success();
    wait_for_revision(2);
    let history = fixture
        .run_pennant("viewer", "rollout history web")
        .expect_success();
    let expected_cells = ["spec.template.spec.containers[main].image", "kubectl-set"];
    let cells: Vec<_> = history.lines().last().unwrap().split_whitespace().collect();
    assert!(cells.ends_with(&expected_cells), "{history}");

    // The Deployment of the database has no pods.
    for series in [
        format!(
            "pennant_stopped_rollouts{{namespace=\"{namespace}\",state=\"AwaitingApproval\"}} 1"
        ),
        format!("pennant_unhealthy_copies{{namespace=\"{namespace}\",cluster=\"eu\"}} 1"),
    ] {
        wait_until(&series, || {
            let mut stream =
                TcpStream::connect(("127.0.0.1", fixture.metrics_port.number())).unwrap();
            stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
            let mut metrics = String::new();
            stream.read_to_string(&mut metrics).unwrap();
            metrics.contains(&series).then_some(()).ok_or(metrics)
        });
    }
}
