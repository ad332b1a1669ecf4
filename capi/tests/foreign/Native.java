import java.nio.ByteBuffer;
import java.util.Random;
import java.util.concurrent.Executors;
import java.util.stream.IntStream;
import java.util.zip.CRC32;
import java.util.zip.Deflater;

/** Does what makes a JVM call malloc: compiling, direct buffers, zlib, threads and child processes. */
public class Native {
    static long job(int seed) {
        var random = new Random(seed);
        var buffer = ByteBuffer.allocateDirect(1024 << random.nextInt(17));
        while (buffer.hasRemaining()) buffer.putLong(random.nextInt(16));
        var deflater = new Deflater(1);
        deflater.setInput(buffer.flip());
        deflater.finish();
        var packed = ByteBuffer.allocateDirect(buffer.capacity());
        deflater.deflate(packed);
        deflater.end();
        var sum = new CRC32();
        sum.update(packed.flip());
        return sum.getValue();
    }

    public static void main(String[] arguments) throws Exception {
        for (int round = 0; round < 3; round++) {
            var pool = Executors.newFixedThreadPool(8);
            var jobs = IntStream.range(20 * round, 20 * round + 20).mapToObj(seed -> pool.submit(() -> job(seed)));
            for (var job : jobs.toList()) System.out.println(job.get());
            pool.shutdown();
            System.gc();
            System.out.println(new ProcessBuilder("sh", "-c", "exit 3").start().waitFor());
        }
    }
}
