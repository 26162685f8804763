// Streams an answer from kvrelay, sets a deadline, cancels, and reads an error's reason.
//
//     npm install && node client.js 127.0.0.1:50051
//
// Set KVRELAY_API_KEY if the server needs a key.
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";
import protobuf from "protobufjs";

const address = process.argv[2];
if (!address) {
  console.error("usage: node client.js HOST:PORT");
  process.exit(1);
}

const protos = loader.loadSync("kvrelay/v1/inference.proto", {
  includeDirs: [fileURLToPath(new URL("../../protos", import.meta.url))],
  defaults: true,
  enums: String,
  longs: String, // a seed does not fit a Number
});
const { InferenceService } = grpc.loadPackageDefinition(protos).kvrelay.v1;
const client = new InferenceService(address, grpc.credentials.createInsecure());

// grpc-js leaves a status's details encoded. These are the fields of google.rpc that are read here.
const { Status, ErrorInfo } = protobuf.parse(`
  syntax = "proto3";
  message Status { repeated Any details = 3; }
  message Any { string type_url = 1; bytes value = 2; }
  message ErrorInfo { string reason = 1; string domain = 2; map<string, string> metadata = 3; }
`).root;

// Returns undefined for a status that gRPC made itself, such as for a refused connection.
function reasonOf(error) {
  return error.metadata
    .get("grpc-status-details-bin")
    .flatMap((bytes) => Status.decode(bytes).details)
    .filter((detail) => detail.typeUrl.endsWith("/google.rpc.ErrorInfo"))
    .map((detail) => ErrorInfo.decode(detail.value))
    .find((info) => info.domain === "kvrelay")?.reason;
}

function generate(sampling, options = {}) {
  const metadata = new grpc.Metadata();
  if (process.env.KVRELAY_API_KEY) {
    metadata.set("authorization", `Bearer ${process.env.KVRELAY_API_KEY}`);
  }
  const chat = { messages: [{ role: "user", content: "Name three rivers." }] };
  return client.generate({ chat, sampling }, metadata, options);
}

// Reads a call that should end with `code`, and returns its error.
async function failureOf(call, code, take = () => {}) {
  try {
    for await (const message of call) take(message);
  } catch (error) {
    if (error.code === code) return error;
    throw error;
  }
  throw new Error(`expected ${grpc.status[code]}, got OK`);
}

for await (const message of generate({ maxTokens: 32, temperature: 0 })) {
  process.stdout.write(message.text);
  if (message.usage) console.log(`\ntokens: ${message.usage.completionTokens}`); // the last message
}

// The deadline travels with the call, so the servers stop working when it passes.
const long = { maxTokens: 1000, ignoreEos: true };
const hurried = generate(long, { deadline: Date.now() + 200 });
const late = await failureOf(hurried, grpc.status.DEADLINE_EXCEEDED);
console.log(`deadline: ${grpc.status[late.code]}`);

// Leaving a `for await` loop does not stop the servers: call `cancel`.
const call = generate(long);
let tokens = 0;
const cancelled = await failureOf(call, grpc.status.CANCELLED, (message) => {
  tokens += message.tokenIds.length;
  if (tokens >= 5) call.cancel();
});
console.log(`cancel: ${grpc.status[cancelled.code]}`);

const refused = await failureOf(generate({ maxTokens: 100_000_000 }), grpc.status.INVALID_ARGUMENT);
console.log(`error: ${reasonOf(refused)}: ${refused.details}`);

client.close();
