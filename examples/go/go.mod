module example.com/client

go 1.19

require (
	google.golang.org/genproto/googleapis/rpc v0.0.0-20240709173604-40e1e62336c5
	google.golang.org/grpc v1.64.1
	google.golang.org/protobuf v1.34.2
)
