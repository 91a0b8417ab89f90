// Runs one of cuDNN's attention graphs for XLA. handler.py compiles and loads this file.
//
// A call's attribute is the graph, as the JSON that graph.py describes. This file decides nothing
// about caps or masks. It hands that description to NVIDIA's frontend, keeps the plan that comes
// back for each device, and runs it on XLA's buffers and stream.

#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#include <cudnn.h>

// The frontend sets whatever attributes its headers have, and another version of the library may
// refuse them when a graph is built. handler.py defines the version that will be loaded.
#define QUOTED(name) #name
#define VERSION_TEXT(major, minor) QUOTED(major) "." QUOTED(minor)
static_assert(CUDNN_MAJOR == LOADED_MAJOR && CUDNN_MINOR == LOADED_MINOR,
              "the cuDNN headers are of " VERSION_TEXT(CUDNN_MAJOR, CUDNN_MINOR)  //
              ", and the library that loads is " VERSION_TEXT(LOADED_MAJOR, LOADED_MINOR));

#include <cudnn_frontend.h>

#include "xla/ffi/api/ffi.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

// The frontend looks up cuDNN's functions in this library, so nothing is linked to one version.
void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace {

namespace fe = cudnn_frontend;
namespace ffi = xla::ffi;
using Json = nlohmann::json;
using Graph = fe::graph::Graph;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;
using Tensors = std::map<std::string, Tensor>;

void Check(fe::error_t status) {
  if (status.is_bad()) throw std::runtime_error(status.get_message());
}

void Check(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS)
    throw std::runtime_error(fe::detail::get_error_string(status));
}

void Check(CUresult status) {
  if (status != CUDA_SUCCESS) throw std::runtime_error("CUDA error " + std::to_string(status));
}

// A function of CUDA's driver. Going through two macros lets cuda.h add its suffix, such as _v2.
#define DRIVER(name)                                                                               \
  ([] {                                                                                            \
    static void* found = fe::detail::get_cuda_symbol(fe::detail::CudaLibrary::CUDA, QUOTED(name)); \
    return reinterpret_cast<decltype(&name)>(found);                                               \
  }())

// The frontend has its own reader for a float in JSON, which expects a string of its bits.
float Number(const Json& number) { return number.get<double>(); }

Tensor Pointwise(Graph& graph, const Json& step, const std::vector<Tensor>& in) {
  auto how = fe::graph::Pointwise_attributes().set_name(step.at("name")).set_mode(step.at("mode"));
  how.set_compute_data_type(step.at("computed_as"));
  if (step.contains("axis")) how.set_axis(step["axis"]);
  Tensor result = in.size() == 1   ? graph.pointwise(in[0], how)
                  : in.size() == 2 ? graph.pointwise(in[0], in[1], how)
                                   : graph.pointwise(in[0], in[1], in[2], how);
  result->set_data_type(step.at("type"));
  return result;
}

// The frontend calls the same function for its flags, so cuDNN sees the pattern that it tuned.
Tensor Band(std::shared_ptr<Graph> graph, const Json& step, Tensor logit) {
  std::optional<int64_t> left, right;
  if (step.contains("window")) left = step["window"].get<int64_t>();
  if (step.at("causal")) right = 0;
  // Only a band that is aligned at the bottom right reads the lengths.
  return fe::graph::attn::score_modifiers::sliding_window_mask(
      graph, logit, fe::DiagonalAlignment_t::TOP_LEFT, left, right, 0, 0, nullptr, nullptr);
}

// A score function. Each step may use the graph's tensors, and the results of all earlier steps.
auto ScoreFunction(const Json& steps, std::shared_ptr<Tensors> named) {
  return [steps, named](std::shared_ptr<Graph> graph, Tensor result) {
    (*named)["given"] = result;
    for (const Json& step : steps) {
      std::vector<Tensor> in;
      for (const Json& input : step.at("inputs")) in.push_back(named->at(input));
      bool is_band = step.at("mode") == "BAND";
      result = is_band ? Band(graph, step, in.at(0)) : Pointwise(*graph, step, in);
      (*named)[step.at("name")] = result;
    }
    return result;
  };
}

// What the two passes have in common.
template <typename Attributes>
Attributes Settings(const Json& description, std::shared_ptr<Tensors> named) {
  Attributes settings;
  settings.set_name("attention").set_attn_scale(Number(description.at("scale")));
  if (named->count("q_lengths")) {
    settings.set_seq_len_q(named->at("q_lengths")).set_seq_len_kv(named->at("kv_lengths"));
  }
  if (description.contains("score")) {
    return settings.set_score_mod(ScoreFunction(description["score"], named));
  }
  const Json& flags = description.at("flags");
  settings.set_padding_mask(flags.at("lengths")).set_causal_mask(flags.at("causal"));
  if (flags.contains("window")) settings.set_diagonal_band_left_bound(flags["window"]);
  return settings;
}

// A tensor's number is its place in the description's list, counted from 1.
void AddAttention(Graph& graph, const Json& description) {
  auto named = std::make_shared<Tensors>();
  Tensors& t = *named;
  t["minus_infinity"] = std::make_shared<fe::graph::Tensor_attributes>(-INFINITY);
  for (const auto& [name, number] : description.at("constants").items()) {
    t[name] = std::make_shared<fe::graph::Tensor_attributes>(Number(number));
  }
  auto lay_out_all = [&](bool results) {
    int64_t number = 0;
    for (const Json& one : description.at("tensors")) {
      ++number;
      if (one.at("is_result") != results) continue;
      Tensor& tensor = t[one.at("name")];
      if (!results) tensor = graph.tensor(fe::graph::Tensor_attributes());
      if (results) tensor->set_output(true);
      tensor->set_name(one["name"]).set_uid(number).set_data_type(one.at("type"));
      tensor->set_dim(one.at("dim")).set_stride(one.at("stride"));
      if (one.contains("offsets")) tensor->set_ragged_offset(t.at(one["offsets"]));
    }
  };
  lay_out_all(/*results=*/false);
  if (t.count("d_out")) {
    auto settings = Settings<fe::graph::SDPA_backward_attributes>(description, named);
    settings.set_deterministic_algorithm(description.at("deterministic"));
    if (description.contains("score")) {
      settings.set_score_mod_bprop(ScoreFunction(description.at("score_gradient"), named));
    }
    if (description.contains("tokens")) {
      settings.set_max_total_seq_len_q(description["tokens"].at(0));
      settings.set_max_total_seq_len_kv(description["tokens"].at(1));
    }
    auto grads = graph.sdpa_backward(t["query"], t["key"], t["value"], t["out"], t["d_out"],
                                     t["lse"], settings);
    t["d_query"] = grads[0], t["d_key"] = grads[1], t["d_value"] = grads[2];
  } else {
    auto settings =
        Settings<fe::graph::SDPA_attributes>(description, named).set_generate_stats(true);
    // Only this implementation is known to make the same kernel of a mask in a function as of a
    // flag.
    if (description.contains("score"))
      settings.set_implementation(fe::AttentionImplementation_t::COMPOSITE);
    auto results = graph.sdpa(t["query"], t["key"], t["value"], settings);
    t["out"] = results[0], t["lse"] = results[1];
  }
  lay_out_all(/*results=*/true);
}

// Compiles the kernels, for the device of `handle`, or else for the one that `graph` was told of.
// Returns the bytes of workspace that they need.
int64_t Build(Graph& graph, const Json& description, int sm_version, cudnnHandle_t handle) {
  graph.set_io_data_type(description.at("type")).set_sm_version(sm_version);
  graph.set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  AddAttention(graph, description);
  Check(graph.validate());
  Check(handle ? graph.build_operation_graph(handle) : graph.build_operation_graph());
  Check(graph.create_execution_plans({fe::HeurMode_t::A}));
  Check(graph.check_support());
  Check(graph.build_plans());
  int64_t workspace = 0;
  Check(graph.get_workspace_size(workspace));
  return workspace;
}

struct Plan {
  Graph graph;
  std::vector<std::pair<size_t, size_t>> places;  // of each tensor: a buffer, and a byte in it
  size_t workspace;
  bool is_loaded = false;
};

// A cuDNN handle serves one device, and one thread at a time.
struct Device {
  std::mutex mutex;
  cudnnHandle_t handle = nullptr;
  std::map<std::string, std::unique_ptr<Plan>, std::less<>> plans;
};

// Makes the stream's device the current one, and keeps other threads from its handle.
class OnDevice {
 public:
  explicit OnDevice(CUstream stream) {
    CUcontext context;
    Check(DRIVER(cuStreamGetCtx)(stream, &context));
    {
      // Never destroyed, since CUDA may have shut down by then.
      static auto& devices = *new std::map<CUcontext, Device>;
      static std::mutex mutex;
      std::lock_guard lock(mutex);
      device_ = &devices[context];
    }
    lock_ = std::unique_lock(device_->mutex);
    Check(DRIVER(cuCtxPushCurrent)(context));
  }

  ~OnDevice() {
    CUcontext popped;
    DRIVER(cuCtxPopCurrent)(&popped);
  }

  cudnnHandle_t handle() {
    if (!device_->handle) Check(fe::detail::create_handle(&device_->handle));
    return device_->handle;
  }

  Plan& plan(std::string_view text) {
    if (auto found = device_->plans.find(text); found != device_->plans.end())
      return *found->second;
    Json description = Json::parse(text);
    auto plan = std::make_unique<Plan>();
    plan->workspace = Build(plan->graph, description, sm_version(), handle());
    for (const Json& one : description.at("tensors"))
      plan->places.emplace_back(one.at("buffer"), one.at("byte"));
    return *(device_->plans[std::string(text)] = std::move(plan));
  }

 private:
  static int sm_version() {
    CUdevice device;
    int major, minor;
    Check(DRIVER(cuCtxGetDevice)(&device));
    Check(
        DRIVER(cuDeviceGetAttribute)(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
    Check(
        DRIVER(cuDeviceGetAttribute)(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
    return 10 * major + minor;
  }

  Device* device_;
  std::unique_lock<std::mutex> lock_;
};

// The buffers are counted through the arguments and then the results. The last is the workspace.
std::vector<ffi::AnyBuffer> Buffers(const Plan& plan, ffi::RemainingArgs args,
                                    ffi::RemainingRets rets) {
  std::vector<ffi::AnyBuffer> buffers;
  for (size_t i = 0; i < args.size(); ++i) buffers.push_back(*args.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < rets.size(); ++i) buffers.push_back(**rets.get<ffi::AnyBuffer>(i));
  if (size_t given = buffers.back().size_bytes(); given < plan.workspace) {
    throw std::runtime_error("it needs " + std::to_string(plan.workspace) +
                             " bytes of workspace, and was given " + std::to_string(given));
  }
  return buffers;
}

void Launch(Plan& plan, const std::vector<ffi::AnyBuffer>& buffers, cudnnHandle_t handle,
            CUstream stream) {
  std::unordered_map<int64_t, void*> pointers;
  int64_t number = 0;
  for (auto [buffer, byte] : plan.places)
    pointers[++number] = static_cast<char*>(buffers.at(buffer).untyped_data()) + byte;
  Check(fe::detail::set_stream(handle, stream));
  Check(plan.graph.execute(handle, pointers, buffers.back().untyped_data()));
}

// A stream of our own, whose work is recorded and thrown away. Other threads may be using XLA's.
struct Rehearsal {
  CUstream stream;

  Rehearsal() {
    Check(DRIVER(cuStreamCreate)(&stream, CU_STREAM_NON_BLOCKING));
    Check(DRIVER(cuStreamBeginCapture)(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  }

  ~Rehearsal() {
    CUgraph recorded = nullptr;
    DRIVER(cuStreamEndCapture)(stream, &recorded);
    if (recorded) DRIVER(cuGraphDestroy)(recorded);
    DRIVER(cuStreamDestroy)(stream);
  }
};

// XLA calls this before it runs any of a program. cuDNN loads its kernels at their first launch,
// which could then wait on a collective that is itself waiting for this thread.
void Initialize(CUstream stream, std::string_view text, ffi::RemainingArgs args,
                ffi::RemainingRets rets) {
  OnDevice device(stream);
  Plan& plan = device.plan(text);
  auto buffers = Buffers(plan, args, rets);
  if (plan.is_loaded) return;
  Rehearsal rehearsal;
  Launch(plan, buffers, device.handle(), rehearsal.stream);
  Check(fe::detail::set_stream(device.handle(), stream));
  plan.is_loaded = true;
}

void Execute(CUstream stream, std::string_view text, ffi::RemainingArgs args,
             ffi::RemainingRets rets) {
  OnDevice device(stream);
  Plan& plan = device.plan(text);
  Launch(plan, Buffers(plan, args, rets), device.handle(), stream);
}

// No exception may pass through XLA's frames.
template <auto Stage>
ffi::Error Guarded(CUstream stream, std::string_view text, ffi::RemainingArgs args,
                   ffi::RemainingRets rets) {
  try {
    Stage(stream, text, args, rets);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("cuDNN's attention graph failed: ") + error.what() +
                                ". To run without it, use backend='triton'.");
  }
}

template <ffi::ExecutionStage stage>
auto Binding() {
  return ffi::Ffi::Bind<stage>()
      .template Ctx<ffi::PlatformStream<CUstream>>()
      .template Attr<std::string_view>("graph")
      .RemainingArgs()
      .RemainingRets();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(initialize, Guarded<Initialize>,
                              Binding<ffi::ExecutionStage::kInitialize>());
// With this trait XLA may record the call into a command buffer, and with it the conditional that
// holds the call. Otherwise the host would wait for that conditional's index in every layer.
XLA_FFI_DEFINE_HANDLER_SYMBOL(execute, Guarded<Execute>, Binding<ffi::ExecutionStage::kExecute>(),
                              {ffi::Traits::kCmdBufferCompatible});
#pragma GCC visibility pop

EXPORTED void use_cudnn(void* library) { fe::cudnn_dlhandle = library; }

// Builds a plan for a chip that is absent, from cuDNN's JSON for its properties. Returns the bytes
// of workspace, with the plan's engine and knobs in `answer`, or else -1, with the reason there.
EXPORTED int64_t build_for(const char* text, const char* chip, int sm_version, char* answer,
                           size_t size) {
  try {
    auto properties = std::make_shared<fe::DeviceProperties>();
    Check(properties->deserialize(std::vector<uint8_t>(chip, chip + strlen(chip))));
    Graph graph;
    graph.set_device_properties(properties);
    int64_t workspace = Build(graph, Json::parse(text), sm_version, nullptr);
    std::string name;
    Check(graph.get_plan_name(name));
    snprintf(answer, size, "%s", name.c_str());
    return workspace;
  } catch (const std::exception& error) {
    snprintf(answer, size, "%s", error.what());
    return -1;
  }
}
