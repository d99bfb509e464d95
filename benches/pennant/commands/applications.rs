//! Times `pennant app` and the previews of an Application, on a hub with two real members. One
//! Helm chart has the objects of all `chart_count` charts.

use pennant::api::object::ObjectExt;
use serde_json::json;

use super::CommandTimer;
use super::bundle::{self, NAMESPACE};
use crate::harness::{TestHub, TestServer};

const APPLICATION_COMMANDS: [&str; 9] = [
    "app apply web --chart CHART --all-clusters",
    "wait application/web --for applied",
    "app list",
    "app status web",
    "render --cluster eu",
    "explain application/web",
    "lint",
    "app apply web --chart CHART --all-clusters --set tag=2",
    "wait application/web --for=applied",
];

fn write_chart(timer: &mut CommandTimer, chart_count: usize) {
    let directory = timer.directory.join("chart");
    std::fs::create_dir_all(directory.join("templates")).unwrap();
    let write_file = |name: &str, text: &str| std::fs::write(directory.join(name), text).unwrap();
    write_file("Chart.yaml", "{apiVersion: v2, name: web, version: 1.0.0}");
    write_file("values.yaml", "tag: 1");
    for index in 0..chart_count {
        let mut text = String::new();
        for mut object in bundle::build_chart(&format!("chart-{index}")) {
            if !object.api_version().starts_with("policy.karmada.io") {
                object["metadata"]["namespace"] = "RELEASE_NAMESPACE".into();
                text += &format!("---\n{}\n", serde_saphyr::to_string(&object).unwrap());
            }
        }
        let text = (text.replace("RELEASE_NAMESPACE", "{{ .Release.Namespace }}"))
            .replace("-0:1.0", "-0:{{ .Values.tag }}");
        write_file(&format!("templates/{index}.yaml"), &text);
    }
    let path = directory.to_str().unwrap().to_owned();
    timer.placeholders.insert("CHART", path);
}

pub fn measure_commands(timer: &mut CommandTimer, chart_count: usize) {
    write_chart(timer, chart_count);
    let members = ["eu", "us"].map(TestServer::start_member);
    let hub = TestHub::start_without_members();
    members.iter().for_each(|member| hub.add_member(member));
    hub.apply_objects(
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}),
    );
    let build_command = || {
        let mut command = hub.build_pennant_command();
        command.args(["-n", NAMESPACE]);
        command
    };
    timer.time_commands(build_command, "(an Application)", &APPLICATION_COMMANDS);
    timer.time_commands(build_command, "", &["app delete web"]);

    let chart = timer.placeholders["CHART"].clone();
    let arguments = ["install", "web", &chart, "-n", NAMESPACE];
    let install_release = || members[0].run_helm(&arguments);
    (timer.time_closure("helm install, on one member", install_release)).expect_success();
    timer.time_commands(build_command, "", &["app adopt web", "app adopt web --yes"]);
}
