// Streams an answer from kvrelay, sets a deadline, cancels, and reads an error's reason.
//
//	./generate.sh && go mod tidy && go run . 127.0.0.1:50051
//
// Set KVRELAY_API_KEY if the server needs a key.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "example.com/client/kvrelayv1"
)

type example struct{ pb.InferenceServiceClient }

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal("usage: go run . HOST:PORT")
	}
	// Dial works on every gRPC release. From 1.63 on, prefer NewClient with insecure.NewCredentials.
	connection, err := grpc.Dial(os.Args[1], grpc.WithInsecure())
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()
	client := example{pb.NewInferenceServiceClient(connection)}

	ctx := context.Background()
	if key := os.Getenv("KVRELAY_API_KEY"); key != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+key)
	}
	client.streamAnswer(ctx)
	client.missDeadline(ctx)
	client.cancelEarly(ctx)
	client.readReason(ctx)
}

func (client example) streamAnswer(ctx context.Context) {
	request := ask(&pb.Sampling{MaxTokens: proto.Int32(32), Temperature: proto.Float64(0)})
	expect(codes.OK, client.generate(ctx, request, func(message *pb.GenerateResponse) {
		fmt.Print(message.Text)
		if message.Usage != nil { // the last message
			fmt.Printf("\ntokens: %d\n", message.Usage.CompletionTokens)
		}
	}))
}

// The deadline travels with the call, so the servers stop working when it passes.
func (client example) missDeadline(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 200*time.Millisecond)
	defer cancel()
	err := client.generate(ctx, longRequest(), func(*pb.GenerateResponse) {})
	fmt.Println("deadline:", expect(codes.DeadlineExceeded, err).Code())
}

func (client example) cancelEarly(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	tokens := 0
	err := client.generate(ctx, longRequest(), func(message *pb.GenerateResponse) {
		if tokens += len(message.TokenIds); tokens >= 5 {
			cancel()
		}
	})
	fmt.Println("cancel:", expect(codes.Canceled, err).Code())
}

func (client example) readReason(ctx context.Context) {
	request := ask(&pb.Sampling{MaxTokens: proto.Int32(100_000_000)})
	failure := expect(codes.InvalidArgument, client.generate(ctx, request, func(*pb.GenerateResponse) {}))
	fmt.Printf("error: %s: %s\n", reasonOf(failure), failure.Message())
}

// generate calls back with each message, and returns nil only if the answer is complete.
func (client example) generate(ctx context.Context, request *pb.GenerateRequest, take func(*pb.GenerateResponse)) error {
	stream, err := client.Generate(ctx, request)
	if err != nil {
		return err
	}
	for {
		message, err := stream.Recv()
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		take(message)
	}
}

// reasonOf returns UNSPECIFIED for a status that gRPC made itself, or a reason newer than the stubs.
func reasonOf(failure *status.Status) pb.ErrorReason {
	for _, detail := range failure.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.Domain == "kvrelay" {
			return pb.ErrorReason(pb.ErrorReason_value[info.Reason])
		}
	}
	return pb.ErrorReason_ERROR_REASON_UNSPECIFIED
}

func ask(sampling *pb.Sampling) *pb.GenerateRequest {
	chat := &pb.Chat{Messages: []*pb.ChatMessage{{Role: "user", Content: "Name three rivers."}}}
	return &pb.GenerateRequest{Input: &pb.GenerateRequest_Chat{Chat: chat}, Sampling: sampling}
}

func longRequest() *pb.GenerateRequest {
	return ask(&pb.Sampling{MaxTokens: proto.Int32(1000), IgnoreEos: proto.Bool(true)})
}

func expect(code codes.Code, err error) *status.Status {
	outcome := status.Convert(err)
	if outcome.Code() != code {
		log.Fatalf("expected %s, got %s: %s", code, outcome.Code(), outcome.Message())
	}
	return outcome
}
