// Tests the kernels and the thread pool without Python, for sanitizers and emulators.
// Usage: self_test [the instruction set that this processor should be given]
#include <chrono>
#include <cstdio>
#include <cstring>
#include <map>
#include <string>
#include <utility>

#include "layers.h"
#include "network.h"

namespace foredraft::test {
namespace {

class Report {
 public:
  void begin(std::string subject) { subject_ = std::move(subject); }
  void expect(bool passed, const char* claim) {
    if (!passed && ++failures_ <= 50) std::printf("FAILED %s: %s\n", subject_.c_str(), claim);
  }
  int failures() const { return failures_; }

 private:
  std::string subject_;
  int failures_ = 0;
};

// The root-mean-square error, as a share of the expected values' own. NaN fails every bound.
template <class Values>
double relative_error(const Values& actual, const Row& expected) {
  double error = 0;
  for (size_t i = 0; i < expected.size(); i++) error += std::pow(actual[i] - expected[i], 2);
  return std::sqrt(error / reference::dot(expected, expected));
}

bool same_bits(const Floats& a, const Floats& b) {
  return a.size() == b.size() && !std::memcmp(a.data(), b.data(), a.size() * sizeof(float));
}

template <class T>
std::vector<T> part(const std::vector<T>& values, Index first, Index last, Index width = 1) {
  return {values.begin() + first * width, values.begin() + last * width};
}

// Feeds positions [first, last) of `tokens` as committed rows, and wants them all.
Sequence chain(const Pages& pages, const Indices& tokens, Index first, Index last) {
  Indices want(last - first);
  std::iota(want.begin(), want.end(), 0);
  return {pages, part(tokens, first, last), last, {}, want};
}

void test_products(Report& report, Matrix& matrix, const Rows& stored, Index rows, Index row_step) {
  std::mt19937 random(6);  // not the weights' seed, or the first row would equal them
  const Index outputs = matrix.view().outputs, inputs = matrix.view().inputs;
  const Format format = matrix.view().format;
  Row expected;
  // With 127 in every group, inputs survive quantisation, so that block formats meet the same tight bound.
  Floats in = random_values(random, rows * inputs, 1), all(rows * outputs);
  const Floats bias = random_values(random, outputs, 8);
  for (Index row = 0; row < rows; row++) {
    for (Index i = 0; i < inputs; i += kGroup) in[row * inputs + i] = row % 2 ? 127 : -127;
    extend(expected, reference::linear({&in[row * inputs], &in[row * inputs] + inputs}, stored, bias));
  }
  matrix.multiply(in.data(), inputs, rows, bias.data(), all.data(), outputs);
  report.expect(relative_error(all, expected) < (format == Format::kFixed16 ? 1e-4 : 1e-5),
                "a product matches the reference");

  // These products round, so the order of the additions shows.
  for (float& value : in) value /= 3;
  matrix.multiply(in.data(), inputs, rows, bias.data(), all.data(), outputs);
  for (Index count = 1; count < rows; count += row_step) {
    Floats some(count * outputs);
    matrix.multiply(&in[(rows - count) * inputs], inputs, count, bias.data(), some.data(), outputs);
    report.expect(same_bits(some, part(all, rows - count, rows, outputs)), "a product ignores the row count");
  }

  const Floats clean = part(all, 1, rows, outputs);
  in[inputs - 1] = NAN;
  matrix.multiply(in.data(), inputs, rows, bias.data(), all.data(), outputs);
  report.expect(std::all_of(all.begin(), all.begin() + outputs, [](float value) { return std::isnan(value); }) &&
                    same_bits(part(all, 1, rows, outputs), clean),
                "a NaN fills its own row and no other");
}

void test_rounded(Report& report, const std::string& set, Format format, Index outputs, Index inputs, Index rows,
                  Index row_step) {
  std::mt19937 random(2);
  const Weights weights(std::make_shared<Runtime>(set, 2), format, outputs, inputs, random);
  Row stored;
  for (const Row& row : weights.stored) extend(stored, row);
  const std::map<Format, double> bounds{
      {Format::kQ4K, 0.07}, {Format::kQ5K, 0.035}, {Format::kQ6K, 0.018}, {Format::kQ8_0, 0.006}};
  report.expect(relative_error(weights.source, stored) <= (bounds.contains(format) ? bounds.at(format) : 0),
                "weights read back as they were given");
  test_products(report, *weights.matrix, weights.stored, rows, row_step);
}

// Random blocks, against the portable kernels' reading of them, which the Python tests hold to the gguf package's.
void test_blocks(Report& report, const std::string& set, Format format) {
  constexpr Index kOutputs = 35, kInputs = 512;
  const std::vector<int> codebook = format == Format::kMxfp4 ? std::vector{0, 1, -12, 12} : std::vector{-127, 113, 1};
  const SourceBlock block = source_block(format);
  const auto runtime = std::make_shared<Runtime>(set, 2), portable = std::make_shared<Runtime>("portable", 1);
  Matrix matrix(runtime, format, kOutputs, kInputs, 0.5f, codebook),
      one(portable, format, 1, block.values, 0.5f, codebook);
  std::mt19937 random(5);
  Rows stored(kOutputs);
  for (Index output = 0; output < kOutputs; output++) {
    std::vector<std::byte> row, bytes(block.bytes);
    for (Floats values(block.values); Index(stored[output].size()) < kInputs;) {
      for (std::byte& byte : bytes) byte = std::byte(random());
      one.fill(0, 1, format, bytes.data(), block.bytes);
      portable->kernels.read_output(one.view(), 0, values.data());
      if (!std::all_of(values.begin(), values.end(), [](float value) { return std::abs(value) < 1e4; })) continue;
      extend(row, bytes), extend(stored[output], Row(values.begin(), values.end()));
    }
    matrix.fill(output, 1, format, row.data(), row.size());
    Floats values(kInputs);
    runtime->kernels.read_output(matrix.view(), output, values.data());
    report.expect(Row(values.begin(), values.end()) == stored[output], "blocks read back exactly");
  }
  test_products(report, matrix, stored, 14, 1);
}

// A sum is largest when the inputs are parallel to the weights. The weights' norms lie just around 1, so that one of
// them leaves their power-of-two scale no slack.
void test_fixed_point_extremes(Report& report, const std::string& set) {
  constexpr Index kSizes = 128, kInputs = kFixed16Group;
  const auto runtime = std::make_shared<Runtime>(set, 1);
  for (Index large : {1, 2, 4, 5, 127, 128}) {
    Floats shape(kInputs, 1e-6f), source, out(kSizes);
    for (Index i = 0; i < large; i++) shape[i] = large % 2 && i % 2 ? -1 : 1;
    for (Index size = 0; size < kSizes; size++)
      for (float value : shape) source.push_back(value / std::sqrt(float(large)) * float(32700 + size) / 32768);
    Matrix matrix(runtime, Format::kFixed16, kSizes, kInputs);
    matrix.fill(0, kSizes, Format::kF32, reinterpret_cast<const std::byte*>(source.data()), source.size() * 4);
    for (float factor : {1.f, -1.f, 1e-25f, -1e35f}) {
      Floats in = shape;
      for (float& value : in) value *= factor;
      matrix.multiply(in.data(), kInputs, 1, nullptr, out.data(), kSizes);
      for (Index size = 0; size < kSizes; size++)
        report.expect(std::abs(out[size] / (large * factor * source[size * kInputs]) - 1) < 5e-4, "no sum overflows");
    }
  }
}

void test_rescoring(Report& report, const std::string& set, Index outputs) {
  constexpr Index kInputs = 45, kRows = 3, kBest = 64;
  std::mt19937 random(4);
  const Weights weights(std::make_shared<Runtime>(set, 2), Format::kQ8_0, outputs, kInputs, random);
  Floats in = random_values(random, kRows * kInputs, 64), exact(kRows * outputs), estimate(exact.size());
  in.back() = NAN;
  weights.matrix->multiply(in.data(), kInputs, kRows, nullptr, exact.data(), outputs);
  for (size_t i = 0; i < exact.size(); i++) estimate[i] = exact[i] + std::normal_distribution<float>()(random);
  estimate[outputs - 1] = 1e3;  // in a panel that is not full
  Floats out = estimate;
  for (Index row = 0; row < kRows; row++) weights.matrix->rescore(&in[row * kInputs], &out[row * outputs]);

  const Index finite = (kRows - 1) * outputs;
  for (Index first = 0; first < finite; first += outputs) {
    Floats sorted = part(estimate, first, first + outputs);
    std::sort(sorted.rbegin(), sorted.rend());
    for (Index i = first; i < first + outputs; i++)
      report.expect(out[i] == exact[i] || (out[i] == estimate[i] && out[i] < sorted[std::min(outputs, kBest) - 1]),
                    "the best estimates become exact, and the rest do or stay as they were");
  }
  report.expect(outputs < 4000 || !same_bits(part(out, 0, finite), part(exact, 0, finite)), "some panels are skipped");
  report.expect(std::all_of(out.begin() + finite, out.end(), [](float value) { return std::isnan(value); }),
                "a row of NaN stays so");
}

// Two interleaved branches cross a page boundary. The second is the real text, and is then moved into place.
void test_tree(Report& report, Network& network, const Indices& tokens, const Floats& logits) {
  constexpr Index kStem = kGroup - 3, kDepth = 6, kEnd = kStem + kDepth;
  Pages pages = network.new_pages();
  network.run({{pages, part(tokens, 0, kStem), kStem, {}, {}}});
  const Pages stem = std::exchange(pages, network.new_pages());
  for (Index group : {0, 1}) {
    network.memory().copy_page(stem[group][0], pages[group][0]);
    network.memory().drop(stem[group][0]);
  }
  Indices parents;
  Floats branch;
  for (Index first = 0; first < kDepth; first += 3) {
    Indices guesses;
    for (Index depth = first; depth < first + 3; depth++) {
      extend(guesses, {depth, tokens[kStem + depth]});
      extend(parents, {depth ? 2 * depth - 2 : -1, 2 * depth - 1});
    }
    extend(branch, network.run({{pages, guesses, kStem, parents, {1, 3, 5}}}));
  }
  report.expect(same_bits(branch, part(logits, kStem, kEnd, Network::kVocabulary)), "a branch equals its chain");

  for (const Indices& table : pages) {
    const auto address = [&](Index slot) { return table[slot / kGroup] * kGroup + slot % kGroup; };
    Indices sources, targets;
    for (Index depth = 0; depth < kDepth; depth++)
      sources.push_back(address(kStem + 2 * depth + 1)), targets.push_back(address(kStem + depth));
    network.memory().copy_slots(sources, targets);
  }
  const Floats next = network.run({chain(pages, tokens, kEnd, kEnd + 2)});
  report.expect(same_bits(next, part(logits, kEnd, kEnd + 2, Network::kVocabulary)),
                "copied slots equal the originals");
}

void test_network(Report& report, const std::string& set, Format format) {
  constexpr Index kLength = 2 * kGroup + 3;
  std::mt19937 random(3);
  Indices tokens(kLength);
  for (Index& token : tokens) token = random() % Network::kVocabulary;

  Network alone(std::make_shared<Runtime>(set, 1), format), threaded(std::make_shared<Runtime>(set, 3), format);
  const Floats logits = alone.run({chain(alone.new_pages(), tokens, 0, kLength)});
  // Keys and values round to 16 bits, and the integer formats round their inputs to 8 or to about 14.
  const double bound = rounds_to_bytes(format) ? 0.015 : format == Format::kFixed16 ? 1e-4 : 2e-5;
  report.expect(relative_error(logits, alone.expected(tokens)) < bound, "logits match the reference");

  const Pages pages = threaded.new_pages(), mate = threaded.new_pages();
  const Indices other(tokens.rbegin(), tokens.rend());
  Floats chunked;
  for (Index first = 0, size = 1; first < kLength; first += size, size *= 2) {
    const Sequence unwanted{mate, part(other, 0, 2), 2, {}, {}};
    extend(chunked, threaded.run({unwanted, chain(pages, tokens, first, std::min(first + size, kLength))}));
  }
  report.expect(same_bits(chunked, logits), "logits ignore chunks, batch mates and threads");
  test_tree(report, threaded, tokens, logits);

  threaded.add_coarse_head();
  report.expect(same_bits(threaded.run({chain(threaded.new_pages(), tokens, 0, kLength)}), logits),
                "a small vocabulary is rescored whole");
}

void test_layers(Report& report, const std::string& set, bool mamba) {
  Layers alone(std::make_shared<Runtime>(set, 1), mamba), threaded(std::make_shared<Runtime>(set, 3), mamba);
  const Floats whole = alone.run(0, Layers::kTokens);
  report.expect(relative_error(whole, alone.expected()) < 1e-5, "the layers match the reference");
  Floats chunked;
  for (Index first = 0, size = 1; first < Layers::kTokens; first += size++)
    extend(chunked, threaded.run(first, std::min(first + size, Layers::kTokens)));
  report.expect(same_bits(chunked, whole), "the layers ignore chunks, replays and threads");
}

// The counters are plain, so that the thread sanitizer sees any job that is not ordered after the one before.
void test_pool(Report& report, Index threads) {
  ThreadPool pool(threads);
  for (Index job = 0; job < 5000; job++) {
    if (job % 500 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(job / 500));  // around the spin time
    Indices calls(job % 23), by_thread(threads);
    pool.run(calls.size(), [&](Index task, Index thread) { calls[task]++, by_thread[thread]++; });
    report.expect(calls == Indices(calls.size(), 1), "each task runs once");
  }

  // Each task waits for all the others, which only a pool whose workers have all woken can finish.
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  std::atomic<Index> arrived{0}, met{0};
  pool.run(threads, [&](Index, Index) {
    for (arrived++; arrived < threads && std::chrono::steady_clock::now() < deadline;) std::this_thread::yield();
    met += arrived == threads;
  });
  report.expect(met == threads, "sleeping workers wake");

  for (int i = 0; i < 20; i++) ThreadPool{threads};  // stopping must not hang on workers that are still starting
}

int run(const char* expected_set) {
  constexpr std::pair<Format, const char*> kFormats[] = {
      {Format::kF32, "f32"},   {Format::kBf16, "bf16"}, {Format::kF16, "f16"},  {Format::kFixed16, "fixed16"},
      {Format::kQ8_0, "q8_0"}, {Format::kQ6K, "q6_k"},  {Format::kQ5K, "q5_k"}, {Format::kQ4K, "q4_k"}};
  Report report;
  report.begin("dispatch");
  if (expected_set) report.expect(instruction_sets().front() == expected_set, "the expected instruction set is chosen");
  for (const std::string& set : instruction_sets()) {
    std::printf("testing %s\n", set.c_str());
    for (const auto& [format, name] : kFormats) {
      report.begin(set + " " + name);
      test_rounded(report, set, format, 1, 1, 2, 1);
      test_rounded(report, set, format, 35, 45, 38, 1);    // every tile height, and more than three tiles
      test_rounded(report, set, format, 33, 3700, 14, 6);  // several cache blocks, and several tasks
      test_network(report, set, format);
    }
    for (int format = int(Format::kQ4_0); format <= int(Format::kCoded); format++) {
      report.begin(set + " block format " + std::to_string(format));
      test_blocks(report, set, Format(format));
    }
    report.begin(set + " experts and recurrent layers");
    for (bool mamba : {false, true}) test_layers(report, set, mamba);
    report.begin(set + " fixed16");
    test_fixed_point_extremes(report, set);
    report.begin(set + " rescoring");
    for (Index outputs : {1, 33, 4099}) test_rescoring(report, set, outputs);
  }
  for (Index threads : {1, 2, 3, 7}) {
    report.begin(std::to_string(threads) + " threads");
    test_pool(report, threads);
  }
  std::printf("%d failures\n", report.failures());
  return report.failures() != 0;
}

}  // namespace
}  // namespace foredraft::test

int main(int argc, char** argv) { return foredraft::test::run(argc > 1 ? argv[1] : nullptr); }
