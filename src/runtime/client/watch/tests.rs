//! Tests of lists and watches against a mock server.

use serde_json::json;

use super::*;
use crate::api::CONFIG_MAP;
use crate::api::object::ObjectExt;
use crate::runtime::client::parse_response;
use crate::runtime::watch_registry::mock_server::{MockResponse, MockServer, ResponseEnd};

fn get_param<'a>(target: &'a str, name: &str) -> Option<&'a str> {
    (target.split(['?', '&'])).find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}

/// `data` is JSON text. Its key must not be mistaken for the one in `metadata`.
fn format_object(name: &str, version: u64, data: &str) -> String {
    let metadata = json!({"name": name, "resourceVersion": version.to_string()});
    format!(r#"{{"data":{{"resourceVersion":{data}}},"metadata":{metadata}}}"#)
}

fn format_event(event_type: &str, object: &str) -> String {
    format!("{{\"type\":\"{event_type}\",\"object\":{object}}}\n")
}

fn format_list(revision: u64, continue_token: &str, items: &[String]) -> String {
    let metadata = json!({"resourceVersion": revision.to_string(), "continue": continue_token});
    format!(r#"{{"metadata":{metadata},"items":[{}]}}"#, items.join(","))
}

fn build_stream(chunks: &[&str], end: ResponseEnd) -> MockResponse {
    MockResponse {
        code: 200,
        chunks: chunks.iter().map(|&chunk| chunk.into()).collect(),
        end,
    }
}

fn describe_object(object: &Value) -> String {
    let suffix = decode::get_decode_error(object).map_or("", |_| " (invalid)");
    format!("{}{suffix}", object.name())
}

/// Runs a watch until it has sent `count` events, and describes them.
async fn collect_events(server: &MockServer, count: usize) -> Vec<String> {
    let query = ListQuery::new(CONFIG_MAP);
    let (sender, mut receiver) = mpsc::channel(8);
    let describe_event = |event: WatcherEvent<Value>| match event {
        WatcherEvent::Listed(objects) => {
            let names: Vec<_> = objects.iter().map(describe_object).collect();
            format!("Listed {}", names.join(", "))
        }
        WatcherEvent::Applied(object) => format!("Applied {}", describe_object(&object)),
        WatcherEvent::Deleted(object) => format!("Deleted {}", describe_object(&object)),
        WatcherEvent::Failed(error) => format!("Failed {:?}", error.code()),
    };
    let decode = |json: &str| query.decode_object(json);
    let receive_events = async {
        let mut events = Vec::new();
        while events.len() < count {
            events.extend(receiver.recv().await);
        }
        events
    };
    tokio::select! {
        () = server.client.list_and_watch(&query, decode, sender, describe_event) => unreachable!(),
        events = tokio::time::timeout(Duration::from_secs(30), receive_events) => events.unwrap(),
    }
}

#[tokio::test]
async fn undecodable_objects_are_delivered_as_invalid() {
    let deep = "[".repeat(200) + &"]".repeat(200);
    let server = MockServer::start_server(move |target| {
        if get_param(target, "watch").is_none() {
            let items = [format_object("a", 1, &deep), format_object("b", 2, "1")];
            return MockResponse::new(200, format_list(2, "", &items));
        }
        let mut invalid_utf8 = format_event("ADDED", &format_object("d", 5, r#""?""#)).into_bytes();
        let index = invalid_utf8.iter().position(|byte| *byte == b'?').unwrap();
        invalid_utf8[index] = 0xff;
        let chunks = vec![
            format_event("MODIFIED", &format_object("b", 3, "1e999")).into(),
            format_event("DELETED", &format_object("a", 4, r#""\ud800""#)).into(),
            invalid_utf8,
            // Another field order.
            format!(
                "{{\"object\":{},\"type\":\"ADDED\"}}\n",
                format_object("e", 6, "1")
            )
            .into(),
        ];
        MockResponse {
            code: 200,
            chunks,
            end: ResponseEnd::Pending,
        }
    })
    .await;
    assert_eq!(
        collect_events(&server, 5).await,
        [
            "Listed a (invalid), b",
            "Applied b (invalid)",
            "Deleted a (invalid)",
            "Applied d (invalid)",
            "Applied e",
        ]
    );
}

#[tokio::test]
async fn typed_decoder_receives_identity_of_mistyped_object() {
    #[derive(serde::Deserialize)]
    struct TypedObject {
        metadata: Value,
        data: Option<Vec<String>>,
    }
    let list = format_list(1, "", &[format_object("a", 1, "1")]);
    let server = MockServer::start_server(move |_| MockResponse::new(200, list.clone())).await;
    let decode = |json: &str| parse_response::<TypedObject>(json.as_bytes());
    let query = ListQuery::new(CONFIG_MAP);
    let result = server.client.list_and_decode_objects(&query, decode).await;
    let object = &result.unwrap().0[0];
    assert!(object.data.is_none());
    assert_eq!(
        describe_object(&json!({"metadata": object.metadata})),
        "a (invalid)"
    );
}

#[tokio::test]
async fn closed_watch_resumes_without_list() {
    let server = MockServer::start_server(|target| {
        let build_event = |name, version| format_event("ADDED", &format_object(name, version, "9"));
        match get_param(target, "resourceVersion") {
            None if get_param(target, "limit") == Some("1") => {
                MockResponse::new(200, format_list(20, "", &[]))
            }
            None => MockResponse::new(200, format_list(1, "", &[])),
            Some("1") => build_stream(&[&build_event("a", 2)], ResponseEnd::Complete),
            Some("2") => {
                let event = build_event("b", 3);
                let (head, tail) = event.split_at(20);
                let chunks = [head, tail, &build_event("c", 4)[..70]];
                build_stream(&chunks, ResponseEnd::Interrupted)
            }
            Some("3") => {
                let bookmark = format_event("BOOKMARK", &format_object("", 7, "9"));
                build_stream(
                    &[&(build_event("c", 4) + &bookmark)],
                    ResponseEnd::Interrupted,
                )
            }
            Some("7") => build_stream(&[&build_event("d", 8)], ResponseEnd::Pending),
            Some(_) => MockResponse::new(400, ""),
        }
    })
    .await;
    assert_eq!(
        collect_events(&server, 5).await,
        [
            "Listed ",
            "Applied a",
            "Applied b",
            "Applied c",
            "Applied d"
        ]
    );
    // Repeated early closes shorten the watch, so that the server ends it first.
    let last_target = server.list_targets().pop().unwrap();
    assert_eq!(get_param(&last_target, "timeoutSeconds"), Some("3"));
}

#[tokio::test]
async fn closed_watch_lists_again_if_server_was_restored() {
    let mut is_restored = false;
    let server = MockServer::start_server(move |target| match get_param(target, "watch") {
        None if is_restored => {
            MockResponse::new(200, format_list(5, "", &[format_object("old", 5, "1")]))
        }
        None => MockResponse::new(200, format_list(9, "", &[format_object("new", 9, "1")])),
        Some(_) if std::mem::replace(&mut is_restored, true) => {
            let event = format_event("ADDED", &format_object("later", 10, "1"));
            build_stream(&[&event], ResponseEnd::Pending)
        }
        Some(_) => build_stream(&[], ResponseEnd::Complete),
    })
    .await;
    assert_eq!(
        collect_events(&server, 3).await,
        ["Listed new", "Failed Some(410)", "Listed old"]
    );
}

#[tokio::test]
async fn watch_fails_if_every_request_is_closed_immediately() {
    let server = MockServer::start_server(|target| match get_param(target, "watch") {
        None => MockResponse::new(200, format_list(1, "", &[])),
        Some(_) => build_stream(&[], ResponseEnd::Complete),
    })
    .await;
    assert_eq!(collect_events(&server, 2).await, ["Listed ", "Failed None"]);
}

#[tokio::test]
async fn watch_fails_if_every_request_is_closed_within_first_event() {
    let server = MockServer::start_server(|target| match get_param(target, "watch") {
        None => MockResponse::new(200, format_list(1, "", &[])),
        Some(_) => {
            // Long enough to count as progress if the watch were idle.
            std::thread::sleep(Duration::from_millis(210));
            build_stream(&[r#"{"type":"ADDED","#], ResponseEnd::Interrupted)
        }
    })
    .await;
    assert_eq!(collect_events(&server, 2).await, ["Listed ", "Failed None"]);
}

#[tokio::test]
async fn initializing_watch_cache_causes_no_failure() {
    let mut rejection_count = 0;
    let server = MockServer::start_server(move |target| match get_param(target, "watch") {
        None => MockResponse::new(200, format_list(1, "", &[])),
        Some(_) if rejection_count < 2 => {
            rejection_count += 1;
            MockResponse::new(429, r#"{"message":"storage is (re)initializing"}"#)
        }
        Some(_) => {
            let event = format_event("ADDED", &format_object("a", 2, "1"));
            build_stream(&[&event], ResponseEnd::Pending)
        }
    })
    .await;
    assert_eq!(collect_events(&server, 2).await, ["Listed ", "Applied a"]);
}

/// Lists 12 objects of `object_bytes` from a server that interrupts a response after
/// `max_response_bytes`, and returns the `limit` of each request.
async fn list_page_limits(object_bytes: usize, max_response_bytes: usize) -> Vec<usize> {
    let get_number = |target: &str, name| get_param(target, name)?.parse::<usize>().ok();
    let server = MockServer::start_server(move |target| {
        let start = get_number(target, "continue").unwrap_or(0);
        let end = (start + get_number(target, "limit").unwrap()).min(12);
        let data = format!("\"{}\"", "x".repeat(object_bytes));
        let items: Vec<_> = (start..end)
            .map(|index| format_object(&index.to_string(), 1, &data))
            .collect();
        let continue_token = if end < 12 {
            end.to_string()
        } else {
            String::new()
        };
        let list = format_list(1, &continue_token, &items);
        match list.get(..max_response_bytes) {
            Some(prefix) => build_stream(&[prefix], ResponseEnd::Interrupted),
            None => MockResponse::new(200, list),
        }
    })
    .await;
    let query = ListQuery::new(CONFIG_MAP);
    let objects = server.client.list_objects(&query).await.unwrap();
    let names = objects.iter().map(ObjectExt::name);
    assert!(names.eq((0..12).map(|index| index.to_string())));
    let targets = server.list_targets();
    (targets.iter())
        .filter_map(|target| get_number(target, "limit"))
        .collect()
}

#[tokio::test]
async fn list_limits_pages_by_bytes() {
    assert_eq!(list_page_limits(10, usize::MAX).await, [64]);
    assert_eq!(
        list_page_limits(1_000_000, usize::MAX).await,
        [64, 4, 2, 2, 2, 2]
    );
    assert_eq!(list_page_limits(50_000, 350_000).await, [64, 4, 3, 3, 3]);
}

#[tokio::test(start_paused = true)]
async fn channel_backlog_is_bounded_by_bytes() {
    for (byte_count, expected_backlog) in [(100, 256), (1 << 20, 3), (4 << 20, 1)] {
        let (sender, receiver) = mpsc::channel(256);
        let output = WatchOutput::<(), ()> {
            sender,
            to_message: &|_| (),
            to_page_message: None,
        };
        let send_message = || output.send_message((), byte_count);
        while (tokio::time::timeout(Duration::from_secs(1), send_message()).await).is_ok() {}
        assert_eq!(receiver.len(), expected_backlog);
    }
}
