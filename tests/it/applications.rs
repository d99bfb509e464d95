//! Applications on a hub, with a chart of our own in an HTTP repository on loopback. The members
//! run no controllers, so tests set the status of each Job and Deployment.

mod hooks;
mod limits;
mod rollouts;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pennant::api::object::as_items;
use pennant::sandbox::executables::Executable;
use serde_json::{Value, json};

use crate::harness::{
    CommandRunner, TestHub, TestServer, build_tool_command, create_temp_directory, wait_until,
};

const CHART_TEMPLATE: &str = r#"
{{- if .Values.generate }}
apiVersion: v1
kind: Secret
metadata: {name: {{ .Release.Name }}}
stringData: {password: {{ randAlphaNum 24 | quote }}}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ .Values.name | default .Release.Name }}}
data: {tag: {{ .Values.tag | quote }}, region: {{ .Values.region | quote }}}
---
{{- if .Values.workload }}
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ .Values.name | default .Release.Name }}}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec: {containers: [{name: web, image: "web:{{ .Values.tag }}"}]}
{{- end }}
{{- range $name, $hook := .Values.hooks }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  annotations:
    helm.sh/hook: {{ $hook.events | quote }}
    helm.sh/hook-weight: {{ $hook.weight | default 0 | quote }}
    helm.sh/hook-delete-policy: {{ $hook.delete | default "before-hook-creation" | quote }}
spec:
  template:
    spec: {restartPolicy: Never, containers: [{name: hook, image: "hook:{{ $.Values.tag }}"}]}
{{- end }}
{{- range .Values.objects }}
---
{{ toJson . }}
{{- end }}
---
{{ tpl (.Values.template | default "") . }}
"#;

/// Serves the files of one directory until the test process exits.
struct ChartRepository {
    url: String,
    is_available: Arc<AtomicBool>,
}

impl ChartRepository {
    /// Publishes versions 1.0.0 and 2.0.0 of the chart `web`.
    fn start_server() -> Self {
        let directory = create_temp_directory("chart-repository");
        let chart = directory.join("web");
        std::fs::create_dir_all(chart.join("templates")).unwrap();
        std::fs::write(chart.join("templates/all.yaml"), CHART_TEMPLATE).unwrap();
        std::fs::write(chart.join("values.yaml"), "{tag: '1', region: none}").unwrap();
        let run_helm = |arguments: &[&str]| {
            let mut command = build_tool_command(Executable::Helm);
            command.current_dir(&directory).args(arguments);
            command.run_to_completion().expect_success();
        };
        for version in ["1.0.0", "2.0.0"] {
            let metadata = format!("{{apiVersion: v2, name: web, version: {version}}}");
            std::fs::write(chart.join("Chart.yaml"), metadata).unwrap();
            run_helm(&["package", "web"]);
        }
        run_helm(&["repo", "index", "."]);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let repository = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            is_available: Arc::new(true.into()),
        };
        let is_available = repository.is_available.clone();
        std::thread::spawn(move || serve_files(&listener, &directory, &is_available));
        repository
    }

    fn set_available(&self, is_available: bool) {
        self.is_available.store(is_available, Ordering::Relaxed);
    }
}

fn serve_files(listener: &TcpListener, directory: &Path, is_available: &AtomicBool) {
    for mut stream in listener.incoming().flatten() {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let target = head.first().and_then(|line| line.split(' ').nth(1));
        let path =
            target.and_then(|target| Some(directory.join(PathBuf::from(target).file_name()?)));
        let body = path.and_then(|path| std::fs::read(path).ok());
        let (status, body) = match body.filter(|_| is_available.load(Ordering::Relaxed)) {
            Some(body) => ("200 OK", body),
            None => ("503 Service Unavailable", Vec::new()),
        };
        let length = body.len();
        let head =
            format!("HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
        _ = stream.write_all(&[head.as_bytes(), &body].concat());
    }
}

struct ApplicationFixture {
    hub: TestHub,
    repository: ChartRepository,
    namespace: String,
}

impl ApplicationFixture {
    fn from_hub(hub: TestHub) -> Self {
        let fixture = Self {
            namespace: hub.create_namespace("application"),
            repository: ChartRepository::start_server(),
            hub,
        };
        fixture.restart_controller(&[]);
        fixture
    }

    /// Restarts `pennant hub` with the repository allowed, and with `flags`.
    fn restart_controller(&self, flags: &[&str]) {
        let url = &self.repository.url;
        let base_flags = ["--leader-elect=false", "--allowed-chart-repository", url];
        self.hub
            .restart_controller_with_flags(&[&base_flags, flags].concat());
    }

    /// Places every Application and ClusterApplication on `clusters`.
    fn apply_placement(&self, clusters: &[&str]) {
        let selectors = ["Application", "ClusterApplication"]
            .map(|kind| json!({"apiVersion": "pennant.dev/v1alpha1", "kind": kind}));
        self.hub.apply_objects(json!({
            "apiVersion": "policy.karmada.io/v1alpha1",
            "kind": "ClusterPropagationPolicy",
            "metadata": {"name": "applications"},
            "spec": {
                "resourceSelectors": selectors,
                "placement": {"clusterAffinity": {"clusterNames": clusters}},
            },
        }));
    }

    fn build_application(&self, name: &str, version: &str, values: Value) -> Value {
        let helm = json!({"repository": self.repository.url, "chart": "web", "version": version});
        json!({
            "apiVersion": "pennant.dev/v1alpha1",
            "kind": "Application",
            "metadata": {"name": name, "namespace": self.namespace},
            "spec": {"source": {"helm": helm}, "values": values},
        })
    }

    /// Waits until the status of `application` on `cluster` has `state`, and `text` in its message.
    #[track_caller]
    fn wait_for_state(&self, application: &Value, cluster: &str, state: &str, text: &str) -> Value {
        let [kind, namespace, name] = [
            &application["kind"],
            &application["metadata"]["namespace"],
            &application["metadata"]["name"],
        ]
        .map(|field| field.as_str().unwrap_or_default());
        wait_until(
            &format!("{name} is {state} on {cluster} with {text:?}"),
            || {
                let stored = self.hub.get_object(kind, namespace, name).unwrap();
                let status = &stored["status"];
                let is_expected = |group: &&Value| {
                    as_items(&group["names"]).contains(&json!(cluster))
                        && group["state"] == state
                        && group["message"].as_str().unwrap_or_default().contains(text)
                        && status["observedGeneration"] == stored["metadata"]["generation"]
                };
                let group = as_items(&status["clusters"]).iter().find(is_expected);
                group.cloned().ok_or_else(|| status.to_string())
            },
        )
    }

    /// The number of Secrets with the hub's records of the Application `name`.
    fn count_stored_secrets(&self, name: &str) -> usize {
        let application = format!("Application {}/{name}", self.namespace);
        (self.hub.list_objects("Secret", "pennant-system").iter())
            .filter(|secret| {
                secret["metadata"]["annotations"]["pennant.dev/application"] == application
            })
            .count()
    }

    fn get_tag(&self, member: &TestServer, name: &str) -> Option<String> {
        let config_map = member.get_object("ConfigMap", &self.namespace, name)?;
        Some(config_map["data"]["tag"].as_str()?.to_owned())
    }

    /// Waits for the unfinished Job `name` with the image tag `tag`.
    #[track_caller]
    fn wait_for_hook(&self, member: &TestServer, name: &str, tag: &str) {
        member.wait_for_object("Job", &self.namespace, name, |job| {
            job["spec"]["template"]["spec"]["containers"][0]["image"] == format!("hook:{tag}")
                && job["status"]["conditions"].is_null()
        });
    }

    #[track_caller]
    fn complete_hook(&self, member: &TestServer, name: &str, tag: &str) {
        self.wait_for_hook(member, name, tag);
        let time = "2026-01-01T00:00:00Z";
        let conditions = ["SuccessCriteriaMet", "Complete"]
            .map(|condition_type| json!({"type": condition_type, "status": "True"}));
        let status = json!({"succeeded": 1, "startTime": time, "completionTime": time, "conditions": conditions});
        member.patch_status("Job", &self.namespace, name, status);
    }

    #[track_caller]
    fn fail_hook(&self, member: &TestServer, name: &str, tag: &str) {
        self.wait_for_hook(member, name, tag);
        let conditions = ["FailureTarget", "Failed"].map(|condition_type| {
            json!({"type": condition_type, "status": "True", "reason": "BackoffLimitExceeded"})
        });
        let status =
            json!({"failed": 1, "startTime": "2026-01-01T00:00:00Z", "conditions": conditions});
        member.patch_status("Job", &self.namespace, name, status);
    }

    /// Waits for the Deployment `name` with the image tag `tag`, and reports it as available.
    #[track_caller]
    fn set_available_status(&self, member: &TestServer, name: &str, tag: &str) {
        let deployment =
            member.wait_for_object("Deployment", &self.namespace, name, |deployment| {
                deployment["spec"]["template"]["spec"]["containers"][0]["image"]
                    == format!("web:{tag}")
            });
        member.set_available_status(&deployment);
    }
}
